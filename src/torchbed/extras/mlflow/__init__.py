"""A logger for MLflow."""
