# @package _global_
# One batch of each stage.
name: debug
trainer:
  max_epochs: 1
  min_epochs: 0
  limit_train_batches: 1
  limit_val_batches: 1
  limit_test_batches: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
