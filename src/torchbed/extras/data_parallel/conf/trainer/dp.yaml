# DataParallel: all GPUs in one process.
defaults:
  - default

accelerator: auto
devices: -1
strategy: dp
