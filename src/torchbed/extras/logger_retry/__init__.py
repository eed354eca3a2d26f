"""Keeps a logger's rows while its tracker is down."""
