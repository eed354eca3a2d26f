"""Truncated backpropagation through time: `trainer.truncated_bptt_steps`."""
