# @package data
# Left like this, these are the weights' own.
mean: null
std: null
image_size: auto
crop_fraction: null # the share of a side that evaluation keeps; 1 keeps the borders
