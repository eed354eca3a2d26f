_target_: torchbed.tasks.schedulers.WarmupStableDecay
_partial_: true
warmup: 0.05 # a number of updates, or a fraction of the run
decay: 0.2 # the linear fall at the run's end, given like warmup; 0: none
final_factor: 0.0 # the last rate, as a share of model.optimizer.lr
