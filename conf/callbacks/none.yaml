# No callbacks. The trainer still saves last.ckpt at the end and on a signal.
