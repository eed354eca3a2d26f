"""The test's confusion matrix, as a picture and a table."""
