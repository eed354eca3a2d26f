"""A GPT to train from scratch, on a text or on files of tokens."""
