_target_: torch.optim.lr_scheduler.StepLR
_partial_: true
step_size: 10 # epochs between drops
gamma: 0.1 # the factor of a drop
