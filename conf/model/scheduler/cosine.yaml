_target_: torchbed.tasks.schedulers.WarmupCosine
_partial_: true
warmup: 0.05 # a number of updates, or a fraction of the run
final_factor: 0.0 # the last rate, as a share of model.optimizer.lr
