"""The order in which an epoch takes a data set's samples, and each sample's seed."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from torchbed.engine import rng
from torchbed.utils.errors import UsageError, say_once

# Larger sets get computed orders and splits. Changing this changes the runs of sets in between.
LARGEST_STORED = 2**24
SKIPPED_AT_ONCE = 2**18  # seeds
ROUNDS = 6


class Order(Protocol):
    def take(self, places: range) -> tuple[Tensor, Tensor]:
        """The indices and the seeds of the samples at these places in the epoch."""


class StoredOrder:
    """Drawn whole at the epoch's start, which takes 16 bytes a sample."""

    def __init__(
        self, size: int, shuffle: bool, weights: Any, seed: int, device: torch.device
    ) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.indices: Any = draw_order(size, shuffle, weights, generator).to(device)
        self.seeds: Any = _draw_seeds(size, generator).to(device)

    def take(self, places: range) -> tuple[Tensor, Tensor]:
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


class SpreadOrder:
    """`count` samples from all over a set, for an evaluation with a limit."""

    def __init__(self, size: int, count: int, seed: int, device: torch.device) -> None:
        self.size, self.count = size, count
        self.seeds = ComputedOrder(count, False, seed, device)

    def take(self, places: range) -> tuple[Tensor, Tensor]:
        seeds = self.seeds.take(places)[1]
        return torch.tensor(spread(places, self.count, self.size), device=seeds.device), seeds


def spread(places: range, count: int, size: int) -> list[int]:
    """Cuts range(size) into `count` stretches, and takes a random index from those at `places`.

    No seed changes the choice, so all runs score the same samples. An even stride would miss
    classes that take turns.
    """
    draws = scramble(np.arange(places.start, places.stop, dtype=np.uint64), 1).tolist()
    starts = [place * size // count for place in range(places.start, places.stop + 1)]
    return [a + draw % (b - a) for (a, b), draw in zip(pairwise(starts), draws, strict=True)]


class EndlessOrder:
    """One pass over a set after another. The epoch starts after `taken` samples of them."""

    def __init__(self, order_of_pass: Callable[[int], Order], size: int, taken: int) -> None:
        self.order_of_pass, self.size, self.taken = lru_cache(1)(order_of_pass), size, taken

    def take(self, places: range) -> tuple[Tensor, Tensor]:
        start, stop, size = self.taken + places.start, self.taken + places.stop, self.size
        parts = [
            self.order_of_pass(n).take(range(max(start - n * size, 0), min(stop - n * size, size)))
            for n in range(start // size, math.ceil(stop / size))
        ]
        indices, seeds = (torch.cat([*map(torch.as_tensor, x)]) for x in zip(*parts, strict=True))
        return indices, seeds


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
    if not (checked.isfinite().all() and checked.min() >= 0 and checked.max() > 0):
        raise UsageError("data.sample_weights must be finite, not negative, and not all 0.")
    return checked


class Permutation:
    """Maps range(size) onto itself, by a Feistel network.

    A number is a row and a column of a grid. Each round shifts the row by a hash of the column,
    and then the column by a hash of the row. A shift can be undone, so no two numbers meet.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.columns = math.isqrt(size)
        self.rows = -(-size // self.columns)
        self.keys = [(rng.derive(seed, n, 0), rng.derive(seed, n, 1)) for n in range(ROUNDS)]

    def __call__(self, places: range) -> np.ndarray:
        numbers = self._shuffle(np.arange(places.start, places.stop, dtype=np.uint64))
        while (outside := numbers >= self.size).any():  # The grid's last row has spare cells.
            numbers[outside] = self._shuffle(numbers[outside])
        return numbers.astype(np.int64)

    def _shuffle(self, numbers: np.ndarray) -> np.ndarray:
        row, column = np.divmod(numbers, self.columns)
        for row_key, column_key in self.keys:
            row = (row + scramble(column, row_key)) % self.rows
            column = (column + scramble(row, column_key)) % self.columns
        return row * self.columns + column


def scramble(numbers: np.ndarray, key: int) -> np.ndarray:
    """A 63-bit hash of each unsigned number, by SplitMix64's steps."""
    mixed = numbers * 0x9E3779B97F4A7C15 + key
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return (mixed ^ (mixed >> 31)) >> 1
