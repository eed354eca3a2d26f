ema:
  _target_: torchbed.callbacks.ema.EMA
  decay: 0.99 # per update
  warmup: false # true: the decay rises to that value as (1 + n) / (10 + n) after n updates
