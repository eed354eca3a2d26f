ema:
  _target_: torchbed.callbacks.ema.EMA
  decay: 0.99 # per update
