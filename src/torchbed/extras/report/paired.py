"""The difference between two configurations' scores, with a 95% interval."""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

LEVEL = 0.95

Scores = Mapping[tuple[Hashable, Hashable], float]  # by fold and seed


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the interval's width; None with too few runs
    pairs: int  # 0 if the runs share no seed, and are compared unpaired

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def difference(scores: Scores, baseline: Scores, folds: int | None = None) -> Difference | None:
    """`folds` is how many the data was cut into. None if there is nothing to compare."""
    own, other = _by_fold(scores), _by_fold(baseline)
    if not (shared := [fold for fold in own if fold in other]):
        return None
    differences = [_by_seed(own[fold], other[fold]) for fold in shared]
    if len(shared) > 1:
        # Further seeds train on the same folds again, so they only sharpen each fold's mean.
        means = [
            fmean(of_fold) if of_fold else fmean(own[fold].values()) - fmean(other[fold].values())
            for fold, of_fold in zip(shared, differences, strict=True)
        ]
        pairs = sum(len(of_fold) or 1 for of_fold in differences)
        return _paired(means, pairs, overlap=1 / ((folds or len(means)) - 1))
    first, second = (list(each[shared[0]].values()) for each in (own, other))
    if (pairs := len(differences[0])) >= min(2, len(first), len(second)):
        return _paired(differences[0], pairs)
    return _unpaired(first, second)


def _by_fold(scores: Scores) -> dict[Hashable, dict[Hashable, float]]:
    by_fold: dict[Hashable, dict[Hashable, float]] = {}
    for (fold, seed), score in scores.items():
        by_fold.setdefault(fold, {})[seed] = score
    return by_fold


def _by_seed(own: dict[Hashable, float], other: dict[Hashable, float]) -> list[float]:
    """The differences. Scores that differ by rounding alone tie, as they do for checkpoints."""
    pairs = [(score, other[seed]) for seed, score in own.items() if seed in other]
    return [0.0 if math.isclose(a, b, rel_tol=1e-12) else a - b for a, b in pairs]


def _paired(differences: Sequence[float], pairs: int, overlap: float = 0.0) -> Difference:
    """Student's t. Nadeau and Bengio's `overlap` is the held-out over the training samples."""
    count, mean = len(differences), fmean(differences)
    if count == 1:
        return Difference(mean, None, pairs)
    error = math.sqrt((1 / count + overlap) * variance(differences))
    return Difference(mean, _quantile(count - 1) * error, pairs)


def _unpaired(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Welch's t."""
    mean = fmean(first) - fmean(second)
    if min(len(first), len(second)) == 1:
        return Difference(mean, None, 0)
    parts = [(variance(each) / len(each), len(each) - 1) for each in (first, second)]
    if not (total := sum(part for part, _ in parts)):
        return Difference(mean, 0.0, 0)
    freedom = 1 / sum((part / total) ** 2 / own for part, own in parts)
    return Difference(mean, _quantile(freedom) * math.sqrt(total), 0)


def _quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + LEVEL) / 2))
