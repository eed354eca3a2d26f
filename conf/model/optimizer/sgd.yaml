_target_: torch.optim.SGD
_partial_: true
lr: 0.05 # the learning rate
momentum: 0.9 # 0 is plain SGD
nesterov: false # needs momentum
weight_decay: 0.0 # L2 penalty
fused: true # one kernel for all parameters; false for sparse or complex ones
