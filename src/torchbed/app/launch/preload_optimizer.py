"""Importing this builds an optimizer, which makes torch import its compiler: that takes seconds."""

import torch

torch.optim.SGD([torch.empty(0)])
