"""A table of numbers and categories, to predict one column from the others."""

from torchbed.data.table.data import Table

__all__ = ["Table"]
