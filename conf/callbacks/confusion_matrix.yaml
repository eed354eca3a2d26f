confusion_matrix:
  _target_: torchbed.callbacks.confusion_matrix.ConfusionMatrix
