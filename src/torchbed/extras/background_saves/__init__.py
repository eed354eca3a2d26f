"""Writes checkpoints while the training goes on: `trainer.save_in_background`."""
