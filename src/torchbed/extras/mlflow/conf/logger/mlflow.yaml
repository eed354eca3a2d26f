mlflow:
  _target_: torchbed.extras.mlflow.logger.MLflowLogger
  tracking_uri: null # null: $MLFLOW_TRACKING_URI, else mlflow.db in paths.log_dir
  experiment: ${name} # made if it is missing
