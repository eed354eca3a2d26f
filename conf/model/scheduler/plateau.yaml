_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
_partial_: true
mode: min # of model.scheduler_monitor
factor: 0.1 # of a drop
patience: 3 # epochs without improvement before a drop
threshold: 0.0001 # the relative gain that counts
min_lr: 0.0 # the floor
