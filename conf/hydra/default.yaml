defaults:
  - override job_logging: none # torchbed sets up logging on every rank
  - override hydra_logging: none
  - override sweeper: grid

run:
  dir: ${paths.log_dir}/${name}/${now:%Y-%m-%d_%H-%M-%S_%f}
sweep:
  dir: ${paths.log_dir}/${name}/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  subdir: auto # named after the job's overrides
output_subdir: null # .hydra/ is written later, once the folder is known to be this run's
job:
  name: torchbed
  chdir: false
