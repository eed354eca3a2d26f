"""`mode=export`: a trained task as a program that runs without torchbed."""
