freeze:
  _target_: torchbed.callbacks.freeze.Freeze
  patterns: [] # names of parts, with wildcards: [net.body, net.layer*]
  unfreeze_at_epoch: null # counted from 0; null: never
