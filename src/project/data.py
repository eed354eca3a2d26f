"""A data set: points on interleaved spirals, with one class for each arm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchbed.engine import Data


class SpiralPoints(Dataset):
    def __init__(self, size: int, arms: int, noise: float, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(size) % arms
        radii = 0.2 + 0.8 * torch.rand(size, generator=generator)
        angles = 2 * math.pi * (radii + self.labels / arms)
        points = radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
        self.points = points + noise * torch.randn(size, 2, generator=generator)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index], self.labels[index]


class Spirals(Data):
    """The three splits. The trainer shuffles and batches them."""

    def __init__(
        self, size: int = 2000, arms: int = 3, noise: float = 0.03, batch_size: int = 64
    ) -> None:
        super().__init__(batch_size=batch_size)
        self.size, self.arms, self.noise = size, arms, noise

    def setup(self, trained_on: dict[str, Any] | None) -> dict[str, Any]:
        """Builds the splits, and returns the spec: what the task must know of the data."""
        self.train = SpiralPoints(self.size, self.arms, self.noise, seed=0)
        self.val = SpiralPoints(500, self.arms, self.noise, seed=1)
        self.test = SpiralPoints(500, self.arms, self.noise, seed=2)
        return {"input_shape": [2], "num_classes": self.arms}
