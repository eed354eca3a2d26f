# @package _global_
# Trains and validates on the same three batches. The loss should approach 0.
name: debug
test: false
trainer:
  max_epochs: 50
  min_epochs: ${trainer.max_epochs}
  overfit_batches: 3
