"""Augments and normalises images by the batch."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import get_worker_info

from torchbed.engine import Spec


class Preprocessing:
    """From a batch of 8-bit images to the network's input."""

    def __init__(self, spec: Spec, flip: bool = False, padding: int = 0, white: int = 255) -> None:
        mean, std = (torch.tensor(spec[name]).view(-1, 1, 1) for name in ("mean", "std"))
        self.scale, self.shift = 1 / (white * std), -mean / std
        self.flip, self.padding = flip, padding

    def move_to(self, device: torch.device) -> None:
        self.scale, self.shift = self.scale.to(device), self.shift.to(device)

    def __call__(self, images: Tensor, seeds: Tensor) -> Tensor:
        if self.flip:
            images = torch.where((seeds % 2 == 1).view(-1, 1, 1, 1), images.flip(3), images)
        if self.padding:
            images = self._crop(images, seeds)
        if get_worker_info():  # straight into shared memory, which saves copying the batch there
            images = torch.empty_like(images, dtype=torch.float32).share_memory_().copy_(images)
        return images.float().mul_(self.scale).add_(self.shift)

    def _crop(self, images: Tensor, seeds: Tensor) -> Tensor:
        count, _, height, width = images.shape
        device, offsets = images.device, 2 * self.padding + 1
        top, left = (((seeds >> bits) % offsets).view(-1, 1, 1) for bits in (1, 32))
        rows = top + torch.arange(height, device=device)[:, None]
        columns = left + torch.arange(width, device=device)
        samples = torch.arange(count, device=device).view(-1, 1, 1)
        padded = functional.pad(images, [self.padding] * 4)
        return padded[samples, :, rows, columns].permute(0, 3, 1, 2)


class Normalise(nn.Module):
    """Takes images in [0, 1]."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(spec[name]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.get_buffer("mean")) / self.get_buffer("std")
