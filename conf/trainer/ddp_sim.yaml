# Several processes on the CPU.
defaults:
  - default

accelerator: cpu
devices: 2
