_target_: torch.optim.lr_scheduler.OneCycleLR
_partial_: true
max_lr: ${model.optimizer.lr} # the peak
pct_start: 0.3 # the share of the run that rises
div_factor: 25.0 # the peak over the first rate
final_div_factor: 10000.0 # the first rate over the last
cycle_momentum: false # true replaces the optimizer's momentum by a cycle from 0.95 to 0.85
