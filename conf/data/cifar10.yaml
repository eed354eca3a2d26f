_target_: torchbed.data.downloaded.CIFAR10
root: ${paths.data_dir} # in torchvision's layout
download: true # if the files are missing
batch_size: 128 # of all processes together
drop_last: null # true leaves out a last training batch that is short
num_workers: 0 # unused: the set stays in memory
val_fraction: 0.1 # of the training split, held out for validation
split_seed: 0 # chooses the held-out samples, whatever the run's seed
flip: true # random horizontal flips
crop_padding: 4 # random crops from an image padded by so many pixels
mean: [0.4914, 0.4822, 0.4465] # per channel, of pixels in [0, 1]
std: [0.247, 0.2435, 0.2616] # per channel, of pixels in [0, 1]
