# @package _global_
_target_: torchbed.extras.release.mode.Release

mode: release
release_allow: [] # words that may stay although they are your name or your machine's, and keys that hold no secret
release_tolerance: 0.001 # how far a score may be from the run's, as a share of it
