defaults:
  - classifier

net:
  _target_: torchbed.nets.mlp.MLP
  hidden_sizes: [256, 128] # one entry per layer
  dropout: 0.0 # after each hidden layer
  batch_norm: false # before each activation
  activation: relu # relu, leaky_relu, gelu, silu or tanh
