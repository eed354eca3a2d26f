# Apple's GPU.
defaults:
  - default

accelerator: mps
devices: 1
