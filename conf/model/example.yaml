defaults:
  - _self_
  - optimizer: adam
  - scheduler: none

_target_: project.task.Classification

net:
  _target_: project.net.Net
  _partial_: true # The task calls it later, with input_shape and num_classes.
  width: 64 # of each hidden layer
