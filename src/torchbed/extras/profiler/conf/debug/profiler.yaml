# @package _global_
# The time per phase over one epoch. trainer.profile=trace also writes trace.json.
name: debug
trainer:
  max_epochs: 1
  min_epochs: 0
  profile: true
