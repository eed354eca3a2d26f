# @package _global_
# Writes predictions.csv.
mode: predict
