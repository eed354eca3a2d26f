"""Divides a table's rows into training, validation and test."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchbed.data.folds import divide, hold_out_fold
from torchbed.engine import UsageError


class Splitter(NamedTuple):
    test_fraction: float
    val_fraction: float
    seed: int
    folds: int  # 0 without cross-validation
    fold: int

    def split(
        self, places: np.ndarray, labels: Tensor | None, groups: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`labels` and `groups` are those of all rows, and `places` names the rows to divide."""
        rest, test = self._hold_out("test_fraction", places, labels, groups)
        if not self.folds:
            return *self._hold_out("val_fraction", rest, labels, groups), test
        own = _at(labels, rest), _at(groups, rest)
        kept, held = hold_out_fold(len(rest), self.folds, self.fold, self.seed, *own)
        return rest[kept.numpy()], rest[held.numpy()], test

    def _hold_out(
        self, key: str, places: np.ndarray, labels: Tensor | None, groups: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if not (fraction := getattr(self, key)):
            return places, places[:0]
        shares = [max(1 - fraction, 1e-12), fraction]
        parts = divide(len(places), shares, self.seed, _at(labels, places), _at(groups, places))
        is_held = parts.bool().numpy()
        if is_held.all() or not is_held.any():
            raise UsageError(
                f"data.{key}={fraction} leaves one side of {len(places)} row(s) empty. Change it, "
                f"or give more {'rows' if groups is None else 'groups'}."
            )
        return places[~is_held], places[is_held]


def _at(values: Tensor | None, places: np.ndarray) -> Tensor | None:
    return None if values is None else values[places]
