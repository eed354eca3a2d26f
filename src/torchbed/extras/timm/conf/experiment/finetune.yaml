# @package _global_
# Fine-tunes a pretrained network on data.root=PATH.
defaults:
  - override /data: image_folder
  - override /data/transform: random_resized_crop
  - override /model: timm
  - override /model/optimizer: adamw
  - override /model/scheduler: cosine
  - override /callbacks: [default, confusion_matrix]

name: finetune
model:
  net:
    name: resnet18.a1_in1k
  label_smoothing: 0.1
  optimizer:
    lr: 0.01 # of the new head
    weight_decay: 0.05
  decay_norms_and_biases: false
  lr_scale:
    net:
      backbone: 0.2
  scheduler:
    warmup: 0.1
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
callbacks:
  early_stopping: null # the last epochs, at a low rate, are the best
