# One process per GPU.
defaults:
  - default

accelerator: gpu
devices: -1
