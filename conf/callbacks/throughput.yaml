throughput:
  _target_: torchbed.callbacks.throughput.Throughput
  unit: samples # or a name for what the step's weight counts, such as tokens
