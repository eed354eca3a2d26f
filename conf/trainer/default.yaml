_target_: torchbed.engine.Trainer

max_epochs: 20 # null: no limit
min_epochs: 0 # early stopping waits for these
max_steps: null # optimizer updates
max_time: null # seconds, "HH:MM:SS" or "DD:HH:MM:SS", over all starts of the run

accelerator: auto # auto, cpu, gpu or mps
devices: 1 # a count, a list of GPU ids, or -1 for all
strategy: ddp # for several devices: ddp (a process each), fsdp (also shards) or dp (one process)
blocks: null # what is sharded or recomputed at a time, by names or classes; null: repeated parts
shard_within_node: false # for fsdp: each node holds a whole copy
activation_checkpointing: false # recomputes the blocks in the backward pass, to save memory
precision: 32 # 32, 64, bf16-mixed or 16-mixed
compile: false # true, or reduce-overhead or max-autotune for CUDA graphs
deterministic: false # true: deterministic kernels, and no TF32 unless tf32 is true
tf32: null # true: faster float32 products on a GPU, with 10 bits of mantissa; null: as torch is set
cudnn_benchmark: null # true: cuDNN times its kernels for each input shape; null: as torch is set
find_unused_parameters: false # for ddp and fsdp, if a step leaves some parameters out
sync_batchnorm: false # BatchNorm over all GPUs' samples
timeout: 1800 # how long a rank waits for the others before the job fails; like max_time
stop_timeout: 60 # how long a job may take to react to a stop signal before it is ended
save_in_background: false # trains on while a copy of the state is written

accumulate_grad_batches: 1 # batches per update
gradient_clip_val: null # the largest norm of the gradients
truncated_bptt_steps: null # cuts batches along time, one update per chunk

limit_train_batches: 1.0 # a whole number counts batches, a fraction is a share, 0 is off
limit_val_batches: 1.0 # like limit_train_batches, as a fixed sample from all over the split
limit_test_batches: 1.0 # like limit_val_batches
overfit_batches: 0 # trains and validates on the same few batches
check_val_every_n_epoch: 1 # null: only by val_check_interval, and at the end
val_check_interval: null # every so many updates, or a fraction of the epoch
num_sanity_val_steps: 2 # validation batches before training
validate_on_start: false # logs a whole validation before training

log_every_n_steps: 50 # updates between rows of train/loss_step
profile: false # true prints the time per phase; trace also writes trace.json
