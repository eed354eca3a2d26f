model_summary:
  _target_: torchbed.callbacks.model_summary.ModelSummary
  depth: 2 # levels of modules shown
