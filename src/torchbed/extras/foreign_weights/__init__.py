"""`weights_path` for other programs' files, and for weights under another prefix."""
