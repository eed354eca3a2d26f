tensorboard:
  _target_: torchbed.loggers.tensorboard.TensorBoardLogger
