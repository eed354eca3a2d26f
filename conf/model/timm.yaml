# A recipe: docs/images.md
defaults:
  - classifier

net:
  _target_: torchbed.nets.timm_net.TimmNet
  name: resnet18 # any of timm's, with or without the weights' tag
  pretrained: true # false starts from random weights
