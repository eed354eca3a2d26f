# @package _global_
# A small GAN. TensorBoard shows its samples as val/samples.
defaults:
  - override /model: gan

name: gan
model:
  optimizer:
    lr: 0.001
    betas: [0.5, 0.999]
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 10
