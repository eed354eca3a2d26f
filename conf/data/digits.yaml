# 1,797 digits of 8x8 pixels by E. Alpaydin and C. Kaynak. They ship with the package.
_target_: torchbed.data.digits.Digits
batch_size: 64 # of all processes together
drop_last: null # true leaves out a last training batch that is short
num_workers: 0 # unused: the set stays in memory
val_fraction: 0.15 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
flip: false # random horizontal flips
crop_padding: 0 # random crops from an image padded by so many pixels
mean: [0.305] # per channel, of pixels in [0, 1]
std: [0.376] # per channel, of pixels in [0, 1]
