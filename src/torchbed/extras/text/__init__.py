"""A text file as sequences of characters."""
