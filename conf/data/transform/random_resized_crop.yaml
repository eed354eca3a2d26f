crop:
  _target_: torchvision.transforms.v2.RandomResizedCrop
  _partial_: true # gets the size from the data
  scale: [0.6, 1.0] # the crop's share of the image's area
flip:
  _target_: torchvision.transforms.v2.RandomHorizontalFlip
  p: 0.5 # 0 for images whose mirror image means something else
