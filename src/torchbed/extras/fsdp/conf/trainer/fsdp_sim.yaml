# Several processes on the CPU, each with a share of the weights.
defaults:
  - default

accelerator: cpu
devices: 2
strategy: fsdp
