"""The time per phase of a fit: `trainer.profile`."""
