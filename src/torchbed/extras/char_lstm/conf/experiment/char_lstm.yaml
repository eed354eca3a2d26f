# @package _global_
# Next-character prediction with truncated backpropagation through time.
defaults:
  - override /data: text
  - override /model: char_lstm

name: char_lstm
model:
  optimizer:
    lr: 0.005
trainer:
  max_epochs: 5
  truncated_bptt_steps: 32
  gradient_clip_val: 1.0
