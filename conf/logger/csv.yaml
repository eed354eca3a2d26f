csv:
  _target_: torchbed.loggers.csv.CSVLogger
