# @package _global_
# One epoch on the CPU, in one process, where a debugger works.
name: debug
trainer:
  max_epochs: 1
  min_epochs: 0
  accelerator: cpu
  devices: 1
