# @package _global_
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /model/optimizer: adamw
  - override /model/scheduler: onecycle

name: fashion_cnn
data:
  flip: true
model:
  label_smoothing: 0.1
  optimizer:
    lr: 0.005
    weight_decay: 0.05
  scheduler:
    cycle_momentum: true
trainer:
  max_epochs: 8
