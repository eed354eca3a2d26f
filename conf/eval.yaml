# Model, data and trainer come from the checkpoint. What is typed applies on top.
defaults:
  - train
  - _self_

_target_: torchbed.app.evaluation.Evaluation

name: eval
mode: test # test, validate, predict or export
input: null # for mode=predict: new inputs instead of the test split, such as a folder of images
export_format: pt2 # for mode=export: pt2 or onnx
export_shape: null # of one input, such as [3,480,640], where data.eval_transform takes any size
