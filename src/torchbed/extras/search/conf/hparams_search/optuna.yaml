# @package _global_
defaults:
  - override /hydra/sweeper: search

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    params: # choice, range, interval and tag(log, ...); a typed value or sweep replaces an entry
      model.optimizer.lr: tag(log, interval(1e-4, 1e-1))
      data.batch_size: choice(32, 64, 128)
