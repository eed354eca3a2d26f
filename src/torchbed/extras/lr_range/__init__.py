"""A learning-rate range test."""
