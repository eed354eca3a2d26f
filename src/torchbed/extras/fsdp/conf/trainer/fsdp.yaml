# One process per GPU, each with a share of the weights.
defaults:
  - default

accelerator: gpu
devices: -1
strategy: fsdp
