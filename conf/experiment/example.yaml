# @package _global_
# An experiment chooses options, and sets values on top of them.
defaults:
  - override /data: example
  - override /model: example

name: example
model:
  optimizer:
    lr: 0.01
trainer:
  max_epochs: 10
