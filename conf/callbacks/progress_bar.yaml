progress_bar:
  _target_: torchbed.callbacks.progress_bar.ProgressBar
  refresh_seconds: 0.2 # of the live bar
  log_seconds: null # between two lines of progress where there is no terminal; null: 10
