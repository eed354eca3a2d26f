"""The commands: all that knows Hydra. Read `cli.py`, `compose.py`, `job.py` and `plan.py` first."""
