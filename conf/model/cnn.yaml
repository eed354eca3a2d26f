defaults:
  - classifier

net:
  _target_: torchbed.nets.cnn.CNN
  stages: [[24], [48, 48], [64]] # channels of each convolution; the image halves between stages
  dropout: 0.25 # before the head
