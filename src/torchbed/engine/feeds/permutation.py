"""A shuffled order that is computed place by place, and so takes no memory."""

import math

import numpy as np

from torchbed.engine import rng

# Larger sets get computed orders and splits. Changing this changes the runs of sets in between.
LARGEST_STORED = 2**24

ROUNDS = 6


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
        while (outside := numbers >= self.size).any():  # the grid's last row may have spare cells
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
