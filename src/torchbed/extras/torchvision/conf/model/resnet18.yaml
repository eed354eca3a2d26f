defaults:
  - classifier

net:
  _target_: torchbed.extras.torchvision.resnet.resnet18
