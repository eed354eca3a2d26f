# Later entries win, so an experiment overrides the groups, and the command line overrides all.
defaults:
  - _self_
  - data: digits
  - model: mlp
  - trainer: default
  - callbacks: default
  - logger: default
  - paths: default
  - hydra: default
  - experiment: null
  - hparams_search: null
  - optional local: default # conf/local/default.yaml: settings of this machine, ignored by git
  - debug: null

_target_: torchbed.app.experiment.Experiment

name: train # runs go to paths.log_dir/NAME/
tags: [] # labels for the trackers
seed: null # null draws one and records it
test: true # test the best checkpoint after training
ckpt_path: null # a run folder or checkpoint to continue
weights_path: null # a run, checkpoint, state dict or .safetensors file that starts a new run
weights_prefix: null # FILE:MODEL, as in teacher:net.backbone; null finds the one that fits
optimized_metric: auto # picks the best checkpoint and ranks sweeps; auto: val/acc, else val/loss
trusted_targets: # what a stored config may call
  - torchbed
  - project
  - torch.nn
  - torch.optim
  - torch.utils.data
  - torchvision.models
  - torchvision.datasets
  - torchvision.transforms
  - torchmetrics
