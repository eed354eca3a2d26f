# @package _global_
_target_: torchbed.extras.export.mode.Export

mode: export
export_format: pt2 # pt2 or onnx
export_shape: null # of one input, such as [3,480,640], where data.eval_transform takes any size
