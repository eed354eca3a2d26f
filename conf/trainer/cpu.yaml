# One process on the CPU.
defaults:
  - default

accelerator: cpu
devices: 1
