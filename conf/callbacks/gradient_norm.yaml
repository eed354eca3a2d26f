gradient_norm:
  _target_: torchbed.callbacks.gradient_norm.GradientNorm
  order: 2 # of the norm, or inf
  per_parameter: false # also one norm for each tensor
