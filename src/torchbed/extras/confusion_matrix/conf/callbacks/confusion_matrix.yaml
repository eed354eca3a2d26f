confusion_matrix:
  _target_: torchbed.extras.confusion_matrix.callback.ConfusionMatrix
