# @package _global_
# Trains and validates on the same three batches. The loss should approach 0.
name: debug
test: false
optimized_metric: null # the final weights count, and nothing stops early
trainer:
  max_epochs: 50
  min_epochs: 0
  overfit_batches: 3
