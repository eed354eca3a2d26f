auroc:
  _target_: torchmetrics.classification.MulticlassAUROC
  _partial_: true # gets num_classes from the data
  average: macro # over the classes
