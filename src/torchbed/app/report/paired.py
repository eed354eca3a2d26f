"""The difference between two configurations' scores, with a 95% interval."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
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
    by_fold = defaultdict(list)
    for key in filter(baseline.__contains__, scores):
        is_tie = math.isclose(scores[key], baseline[key], rel_tol=1e-12)  # as checkpoints have it
        by_fold[key[0]].append(0.0 if is_tie else scores[key] - baseline[key])
    pairs = sum(map(len, by_fold.values()))
    if len(by_fold) > 1:
        # Further seeds train on the same folds again, so they only sharpen each fold's mean.
        means = list(map(statistics.fmean, by_fold.values()))
        return _paired(means, pairs, overlap=1 / ((folds or len(means)) - 1))
    has_one_fold = len({fold for fold, _ in [*scores, *baseline]}) == 1
    if pairs > 1 or (pairs and (not has_one_fold or min(len(scores), len(baseline)) == 1)):
        return _paired(next(iter(by_fold.values())), pairs)
    return _unpaired(list(scores.values()), list(baseline.values())) if has_one_fold else None


def _paired(differences: Sequence[float], pairs: int, overlap: float = 0.0) -> Difference:
    """Student's t. Nadeau and Bengio's `overlap` is the held-out over the training samples."""
    count, mean = len(differences), statistics.fmean(differences)
    if count == 1:
        return Difference(mean, None, pairs)
    variance = (1 / count + overlap) * statistics.variance(differences)
    return Difference(mean, _quantile(count - 1) * math.sqrt(variance), pairs)


def _unpaired(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Welch's t."""
    mean = statistics.fmean(first) - statistics.fmean(second)
    if min(len(first), len(second)) == 1:
        return Difference(mean, None, 0)
    parts = [(statistics.variance(each) / len(each), len(each) - 1) for each in (first, second)]
    if not (variance := sum(part for part, _ in parts)):
        return Difference(mean, 0.0, 0)
    freedom = 1 / sum((part / variance) ** 2 / own for part, own in parts)
    return Difference(mean, _quantile(freedom) * math.sqrt(variance), 0)


def _quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, (1 + LEVEL) / 2))
