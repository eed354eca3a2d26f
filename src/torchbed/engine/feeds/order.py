"""The order in which an epoch takes a data set's samples, and each sample's seed."""

from typing import Any

import torch
from torch import Tensor

from torchbed.engine.feeds.permutation import Permutation
from torchbed.utils.errors import UsageError, say_once

SKIPPED_AT_ONCE = 2**18  # seeds


class StoredOrder:
    """Drawn whole at the epoch's start, which takes 16 bytes a sample."""

    def __init__(
        self, size: int, shuffle: bool, weights: Any, seed: int, device: torch.device
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.indices = draw_order(size, shuffle, weights, generator).to(device)
        self.seeds = _draw_seeds(size, generator).to(device)

    def take(self, places: range) -> tuple[Tensor, Tensor]:
        """The indices and the seeds of the samples at these places in the epoch."""
        return self.indices[places.start : places.stop], self.seeds[places.start : places.stop]


class ComputedOrder:
    """For a large set: made batch by batch. Unshuffled, it equals `StoredOrder`."""

    def __init__(self, size: int, shuffle: bool, seed: int, device: torch.device) -> None:
        self.permutation = Permutation(size, seed) if shuffle else None
        self.generator, self.device = torch.Generator().manual_seed(seed), device
        self.drawn = 0  # seeds so far

    def take(self, places: range) -> tuple[Tensor, Tensor]:
        """The places must lie after those of the call before."""
        for start in range(self.drawn, places.start, SKIPPED_AT_ONCE):
            _draw_seeds(min(SKIPPED_AT_ONCE, places.start - start), self.generator)
        seeds, self.drawn = _draw_seeds(len(places), self.generator), places.stop
        if self.permutation:
            indices = torch.from_numpy(self.permutation(places))
        else:
            indices = torch.arange(places.start, places.stop)
        return indices.to(self.device), seeds.to(self.device)


def _draw_seeds(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2**62, (count,), generator=generator)


def draw_order(size: int, shuffle: bool, weights: Any, generator: torch.Generator) -> Tensor:
    if weights is None:
        return torch.randperm(size, generator=generator) if shuffle else torch.arange(size)
    say_once(f"Each epoch draws {size:,} samples by data.sample_weights, with replacement.")
    # torch.multinomial takes at most 2**24 weights.
    bounds = checked_weights(weights, size).cumsum(0)
    draws = 1 - torch.rand(size, generator=generator, dtype=torch.float64)  # never 0
    return torch.searchsorted(bounds, draws * bounds[-1])


def checked_weights(weights: Any, size: int) -> Tensor:
    try:
        checked = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError):
        raise UsageError("data.sample_weights must be a list or a tensor of numbers.") from None
    if checked.shape != (size,):
        raise UsageError(
            f"data.sample_weights is shaped {tuple(checked.shape)}, but data.train has {size} "
            "samples. Give one weight for each sample, such as class_weights[labels]."
        )
    if not (checked.isfinite().all() and checked.min() >= 0 < checked.max()):
        raise UsageError("data.sample_weights must be finite, not negative, and not all 0.")
    return checked
