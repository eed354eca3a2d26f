"""Submits a grid to Slurm without waiting, and later says how its jobs stand."""
