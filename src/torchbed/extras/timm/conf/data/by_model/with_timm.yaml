# @package data
# Left open, these are the weights' own.
mean: null
std: null
