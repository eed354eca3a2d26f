"""Optimizers and schedulers: building, stepping and continuing them."""
