progress_bar:
  _target_: torchbed.callbacks.progress_bar.ProgressBar
  refresh_seconds: 0.2 # of the live bar
