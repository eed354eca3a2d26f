# Model, data and trainer come from the checkpoint. What is typed applies on top.
defaults:
  - train
  - _self_
  - mode: test

_target_: torchbed.app.evaluation.Evaluation

name: eval
mode: test # test, validate or predict; an extra may add one
input: null # for mode=predict: new inputs instead of the test split, such as a folder of images
accept_changed_code: false # true scores the weights through edited code, even if the run's own scores no longer come out
