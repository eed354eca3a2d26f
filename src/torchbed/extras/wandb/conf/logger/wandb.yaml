wandb:
  _target_: torchbed.extras.wandb.logger.WandbLogger
  project: torchbed # made if it is missing
  entity: null # null: your default
  offline: false # keeps the run on disk, for `wandb sync`
