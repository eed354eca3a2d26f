learning_rate:
  _target_: torchbed.callbacks.learning_rate.LearningRate
