defaults:
  - classifier

net:
  _target_: torchbed.extras.timm.net.TimmNet
  name: resnet18 # any of timm's, with or without the weights' tag
  pretrained: true # false starts from random weights
