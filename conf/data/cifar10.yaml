defaults:
  - _self_
  - transform: null
  - optional by_model: with_${oc.select:model,none} # what a model changes here

_target_: torchbed.data.downloaded.CIFAR10
root: ${paths.data_dir} # in torchvision's layout
download: true # if the files are missing
batch_size: 128 # of all processes together
drop_last: false # true leaves out a last training batch that is short
num_workers: 0 # processes that run transforms; without those, unused
val_fraction: 0.1 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
folds: null # how many folds there are; null: 5
fold: null # validates on this fold, counted from 0, in place of val_fraction
independent_repeats: null # true: equal samples are independent draws, and no copies to keep in one split
balanced: null # true draws each class equally often, with replacement
image_size: null # resizes the images to this side; null keeps their own
flip: true # random horizontal flips
crop_padding: 4 # random crops from an image padded by so many pixels
mean: [0.4914, 0.4822, 0.4465] # per channel, of pixels in [0, 1]
std: [0.247, 0.2435, 0.2616] # per channel, of pixels in [0, 1]
transform: null # torchvision's v2 transforms for training: one, a list or a dict
eval_transform: null # the same for validation, test, prediction and export
mixup: null # MixUp's alpha, such as 0.2
cutmix: null # CutMix's alpha, such as 1.0; with both, each image gets one of them
