# @package data
# Left open, these are the weights' own. A recipe: docs/images.md
mean: null
std: null
