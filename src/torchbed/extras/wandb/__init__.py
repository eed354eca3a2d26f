"""A logger for Weights & Biases."""
