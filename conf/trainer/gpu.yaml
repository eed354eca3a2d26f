# One CUDA GPU.
defaults:
  - default

accelerator: gpu
devices: 1
