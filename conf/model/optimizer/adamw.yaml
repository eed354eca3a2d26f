_target_: torch.optim.AdamW
_partial_: true
lr: 0.001 # the learning rate
betas: [0.9, 0.999] # decay of the two moments
eps: 1.0e-8 # added to the denominator
weight_decay: 0.01 # decoupled
amsgrad: false # keeps the largest second moment
fused: true # one kernel for all parameters; false for sparse or complex ones
