# One Slurm job per run. On preemption or the time limit it saves, is requeued, and continues.
defaults:
  - submitit_slurm

partition: null
timeout_min: 240
cpus_per_task: 4
gpus_per_node: null # with trainer=ddp, the one task starts a rank for each
signal_delay_s: 120 # the time to save before the limit
max_num_timeout: 20 # requeues
