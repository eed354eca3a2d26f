# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: mlp
  - override /model/optimizer: adamw
  - override /model/scheduler: onecycle

name: fashion_mlp
model:
  label_smoothing: 0.1
  optimizer:
    lr: 0.002
    weight_decay: 0.05
  scheduler:
    cycle_momentum: true
trainer:
  max_epochs: 15
