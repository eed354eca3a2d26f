import numpy as np
import torch
from torch import Tensor

from torchbed.engine import UsageError, rng
from torchbed.engine.order import scramble

BLOCK = 256  # neighbours, of which a computed split holds out its share


def hold_out(size: int, fraction: float, seed: int, key: str) -> tuple[Tensor, Tensor]:
    """The indices that stay, and a random `fraction` of them that is held out, each in order."""
    held = _count_held(size, fraction, key)
    order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
    return order[held:].sort().values, order[:held].sort().values


def hold_out_computed(
    size: int, fraction: float, seed: int, key: str
) -> tuple["ComputedIndices", "ComputedIndices"]:
    """Like `hold_out`, for a set too large to list. It holds out other samples."""
    held = _count_held(size, fraction, key)
    return ComputedIndices(size, held, seed, False), ComputedIndices(size, held, seed, True)


class ComputedIndices:
    """One side of a split, in order. Each block holds out its samples with the lowest hashes."""

    def __init__(self, size: int, held: int, seed: int, is_held: bool) -> None:
        self.size, self.held, self.is_held = size, held, is_held
        self.key = rng.derive(seed, "split")

    def __len__(self) -> int:
        return self.held if self.is_held else self.size - self.held

    def __getitem__(self, place: int) -> int:
        place = range(len(self))[place]  # counts from the end, and raises, as a list does
        start = self._block_of(place) * BLOCK
        stop = min(start + BLOCK, self.size)
        by_hash = scramble(np.arange(start, stop, dtype=np.uint64), self.key).argsort()
        count = self._held_before(stop) - self._held_before(start)
        if self.is_held:
            own, before = by_hash[:count], self._held_before(start)
        else:
            own, before = by_hash[count:], start - self._held_before(start)
        return start + int(np.sort(own)[place - before])

    def _held_before(self, index: int) -> int:
        return index * self.held // self.size

    def _block_of(self, place: int) -> int:
        """The last block that has at most `place` samples of this side before it."""
        if self.is_held:
            return ((place + 1) * self.size - 1) // (self.held * BLOCK)
        return place * self.size // ((self.size - self.held) * BLOCK)


def _count_held(size: int, fraction: float, key: str) -> int:
    held = max(1, round(size * fraction)) if fraction else 0
    if held >= size:
        raise UsageError(f"{key}={fraction} leaves none of {size} samples to train on. Lower it.")
    return held
