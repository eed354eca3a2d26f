f1:
  _target_: torchmetrics.classification.MulticlassF1Score
  _partial_: true # gets num_classes from the data
  average: macro # over the classes
