# @package _global_
# Raises the learning rate until the loss blows up, draws that, and prints a rate to use.
name: debug
test: false
optimized_metric: null
trainer:
  max_epochs: null
  min_epochs: 0
  max_steps: 200
  limit_val_batches: 0
  val_check_interval: null
  log_every_n_steps: 1
logger:
  tensorboard: null
callbacks:
  model_checkpoint: null
  early_stopping: null
  learning_rate: null
  lr_range:
    _target_: torchbed.extras.lr_range.callback.LRRange
    min_lr: 1e-7
    max_lr: 10.0
