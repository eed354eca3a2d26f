_target_: torchbed.data.downloaded.FashionMNIST
root: ${paths.data_dir} # in torchvision's layout
download: true # if the files are missing
batch_size: 128 # of all processes together
drop_last: null # true leaves out a last training batch that is short
num_workers: 0 # unused: the set stays in memory
val_fraction: 0.1 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
flip: false # random horizontal flips
crop_padding: 0 # random crops from an image padded by so many pixels
mean: [0.286] # per channel, of pixels in [0, 1]
std: [0.353] # per channel, of pixels in [0, 1]
