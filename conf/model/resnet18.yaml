defaults:
  - classifier

net:
  _target_: torchbed.nets.resnet.resnet18
