# eval.py chooses this if ckpt_path is a folder of runs.
defaults:
  - grid

path: torchbed.extras.report.each_run.EachRun
