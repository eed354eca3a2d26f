"""Trains a run again from its snapshot, and compares the two."""
