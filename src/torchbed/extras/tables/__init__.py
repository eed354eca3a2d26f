"""Classification and regression on a table of numbers and categories."""
