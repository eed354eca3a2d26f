# One Slurm job per run. On preemption or the time limit it saves, is requeued, and continues.
defaults:
  - submitit_slurm_schema

partition: null # null: the default one
timeout_min: 240 # the time limit of each start
cpus_per_task: 4 # for the ranks and their loader workers
gpus_per_node: null # with trainer=ddp, the one task starts a rank for each
signal_delay_s: 120 # the time to save before the limit
max_num_timeout: 20 # requeues
wait: true # false submits a grid and returns; the same command later reports on it
retry_failed: false # with wait=false: true submits the failed jobs again too
