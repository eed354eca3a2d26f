model_checkpoint:
  _target_: torchbed.callbacks.model_checkpoint.ModelCheckpoint
  monitor: ${optimized_metric} # null keeps the newest instead of the best
  mode: auto # min or max; auto goes by the metric's higher_is_better, else its name
  save_top_k: 1 # -1 keeps all, 0 only last.ckpt
  every_n_steps: null # also saves last.ckpt every so many updates
  every_minutes: 10 # and after so long without a save
  keep_every_n_steps: null # keeps a checkpoint for good every so many updates, as step_NUMBER.ckpt
