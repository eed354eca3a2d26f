# @package _global_
# Scores the validation split.
mode: validate
