defaults:
  - classifier

net:
  _target_: torchbed.extras.torchvision.net.TorchvisionNet
  name: resnet18 # any of torchvision's classifiers
  weights: null # torchvision's name for them, such as DEFAULT, or a state dict's file
  image_size: null # resizes inside the network; null: only as far as the network needs
