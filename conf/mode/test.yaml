# @package _global_
# Scores the test split.
mode: test
