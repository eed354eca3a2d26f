"""A PyTorch research template. The trainer is `torchbed.engine`."""
