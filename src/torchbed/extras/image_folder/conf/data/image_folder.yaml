defaults:
  - _self_
  - transform: null
  - optional by_model: with_${oc.select:model,none} # what a model changes here

_target_: torchbed.extras.image_folder.data.ImageFolder
root: null # holds CLASS/ folders, or train/CLASS/ with val/ and test/ beside it
image_size: 64 # the middle square is resized to this; pretrained networks expect 224
test_fraction: 0.1 # held out for the test, where root has no splits
skip_unreadable: false # leaves damaged files out, which means decoding all of them first
batch_size: 32 # of all processes together
drop_last: false # true leaves out a last training batch that is short
num_workers: 0 # processes that decode; never changes a result
val_fraction: 0.1 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
folds: null # how many folds there are; null: 5
fold: null # validates on this fold, counted from 0, in place of val_fraction
group: null # folder, or a regular expression that finds the group in an image's path; a group stays in one split
independent_repeats: null # true: equal samples are independent draws, and no copies to keep in one split
balanced: null # true draws each class equally often, with replacement
flip: false # random horizontal flips
crop_padding: 0 # random crops from an image padded by so many pixels
mean: [0.485, 0.456, 0.406] # per channel, of pixels in [0, 1]
std: [0.229, 0.224, 0.225] # per channel, of pixels in [0, 1]
transform: null # torchvision's v2 transforms for training: one, a list or a dict
eval_transform: null # the same for validation, test, prediction and export
mixup: null # MixUp's alpha, such as 0.2
cutmix: null # CutMix's alpha, such as 1.0; with both, each image gets one of them
