_target_: hydra_plugins.torchbed_sweepers.ImportedSweeper
path: torchbed.extras.search.sweeper.Search
job_callback: torchbed.extras.search.pruning.Pruning
n_trials: 20 # in all, failed ones included
n_jobs: 1 # trials handed to the launcher at a time
direction: null # minimize or maximize; null follows optimized_metric
sampler: # any of Optuna's samplers
  _target_: optuna.samplers.TPESampler
  seed: 0 # a trial draws from this and its number
pruner: null # any of Optuna's pruners, such as {_target_: optuna.pruners.MedianPruner}
repeats: null # a trial's score is the mean of these runs: {seed: [0, 1, 2]}, or with data.fold
params: {} # the search space
_recursive_: false
