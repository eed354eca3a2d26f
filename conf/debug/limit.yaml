# @package _global_
# Three epochs on a small share of the data.
name: debug
trainer:
  max_epochs: 3
  min_epochs: 0
  limit_train_batches: 0.01
  limit_val_batches: 0.05
  limit_test_batches: 0.05
