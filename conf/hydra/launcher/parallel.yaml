# Jobs side by side on this machine, each with its own GPU or its share of the cores.
defaults:
  - joblib

n_jobs: 2 # at a time; usually the number of GPUs
batch_size: "1" # jobs that a worker takes at once
