# One process per GPU, each with a share of the weights: docs/large-models.md
defaults:
  - default

accelerator: gpu
devices: -1
strategy: fsdp
