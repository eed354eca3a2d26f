# @package _global_
# A small GPT on characters, trained by steps.
defaults:
  - override /data: text
  - override /model: gpt
  - override /model/scheduler: wsd

name: gpt
data:
  sequence_length: 64
  batch_size: 12
model:
  net:
    token_shift: true
  optimizer:
    lr: 0.003
    betas: [0.9, 0.99]
    weight_decay: 0.1
  scheduler:
    warmup: 50
trainer:
  max_epochs: null
  max_steps: 2000
  val_check_interval: 250
  gradient_clip_val: 1.0
callbacks:
  early_stopping: null # most of the gain comes late, with the decay
  throughput:
    _target_: torchbed.callbacks.throughput.Throughput
    unit: tokens
