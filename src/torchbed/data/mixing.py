"""MixUp and CutMix."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchbed.engine import BatchedDataset


class Mixed(BatchedDataset):
    """Mixes each image with another, and its label into probabilities.

    The other image comes from the whole set, by the sample's seed. Taken from the batch, it would
    depend on how batches are divided among processes.
    """

    def __init__(
        self, images: BatchedDataset, num_classes: int, mixup: float, cutmix: float, weights: Any
    ) -> None:
        self.images, self.num_classes = images, num_classes
        self.mixup, self.cutmix = mixup, cutmix
        weights = np.ones(len(images)) if weights is None else np.asarray(weights, np.float64)
        self.bounds = weights.cumsum()

    def __len__(self) -> int:
        return len(self.images)

    def move_to(self, device: torch.device) -> bool:
        return self.images.move_to(device)

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self.images.load_batch(indices, seeds)
        generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
        partners = np.searchsorted(self.bounds, [self._place(each) for each in generators])
        partner_seeds = [int(each.integers(2**62)) for each in generators]
        others, other_labels = self.images.load_batch(
            indices.new_tensor(partners), seeds.new_tensor(partner_seeds)
        )
        height, width = images.shape[2:]
        masks = np.stack([self._mask(each, height, width) for each in generators])
        shares = images.new_tensor(masks.mean((1, 2), dtype=np.float64))[:, None]
        own, other = (one_hot(x, self.num_classes).to(images) for x in (labels, other_labels))
        return images.lerp(others, images.new_tensor(masks)[:, None]), own.lerp(other, shares)

    def _place(self, generator: np.random.Generator) -> float:
        return (1 - generator.random()) * self.bounds[-1]  # never 0

    def _mask(self, generator: np.random.Generator, height: int, width: int) -> np.ndarray:
        """The other image's share in each pixel."""
        if self.mixup and (not self.cutmix or generator.random() < 0.5):
            return np.full((height, width), generator.beta(self.mixup, self.mixup), np.float32)
        side = math.sqrt(generator.beta(self.cutmix, self.cutmix))
        box = []
        for size in (height, width):
            middle = generator.random() * size
            start, stop = (round(middle + sign * side * size / 2) for sign in (-1, 1))
            box.append(slice(max(start, 0), stop))
        mask = np.zeros((height, width), np.float32)
        mask[tuple(box)] = 1
        return mask
