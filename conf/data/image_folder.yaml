_target_: torchbed.data.image_folder.ImageFolder
root: null # holds CLASS/ folders, or train/CLASS/ with val/ and test/ beside it
image_size: 64 # the middle square is resized to this; pretrained networks expect 224
test_fraction: 0.1 # held out for the test, where root has no splits
skip_unreadable: false # leaves damaged files out, which means decoding all of them first
batch_size: 32 # of all processes together
drop_last: null # true leaves out a last training batch that is short
num_workers: 0 # processes that decode; never changes a result
val_fraction: 0.1 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
flip: false # random horizontal flips
crop_padding: 0 # random crops from an image padded by so many pixels
mean: [0.485, 0.456, 0.406] # per channel, of pixels in [0, 1]
std: [0.229, 0.224, 0.225] # per channel, of pixels in [0, 1]
