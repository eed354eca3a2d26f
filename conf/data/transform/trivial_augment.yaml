defaults:
  - random_resized_crop

augment:
  _target_: torchvision.transforms.v2.TrivialAugmentWide
  interpolation: 2 # bilinear, in Pillow's numbering
