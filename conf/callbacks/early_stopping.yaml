early_stopping:
  _target_: torchbed.callbacks.early_stopping.EarlyStopping
  monitor: ${optimized_metric} # may differ from the checkpoints'
  mode: auto # min or max; auto goes by the metric's higher_is_better, else its name
  patience: 10 # checks without improvement
  min_delta: 0.0 # the gain that counts as one
