"""Splits that keep the classes' shares and keep groups together, and folds made of them."""

import heapq
from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from torchbed.engine import Role, UsageError
from torchbed.utils.hints import Count, Range

DEFAULT_FOLDS = 5

Folds = Annotated[Annotated[int, Range(2)] | None, Role.SPLIT]
Fold = Annotated[Count | None, Role.SPLIT, Role.REPLICATE]


def count_folds(folds: int | None, fold: int | None) -> int:
    """How many there are, or 0 without cross-validation."""
    if fold is None:
        if folds:
            each = ",".join(map(str, range(folds)))
            raise UsageError(
                f"data.folds={folds} needs the fold to validate on: data.fold=0, or for all of "
                f"them -m data.fold={each}"
            )
        return 0
    folds = folds or DEFAULT_FOLDS
    if not 0 <= fold < folds:
        raise UsageError(
            f"data.fold={fold} is none of {folds} folds, which count from 0 to {folds - 1}. "
            "Choose one of those, or raise data.folds."
        )
    return folds


def hold_out_fold(
    size: int,
    folds: int,
    fold: int,
    seed: int,
    labels: Tensor | None = None,
    groups: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The indices of the other folds, and those of `fold`, each in order."""
    parts = divide(size, [1] * folds, seed, labels, groups)
    if (filled := len(parts.unique())) < folds:
        units = "samples" if groups is None else "groups"
        raise UsageError(f"data.folds={folds} is more than there are {units}: {filled}. Lower it.")
    return (parts != fold).nonzero()[:, 0], (parts == fold).nonzero()[:, 0]


def divide(
    size: int,
    shares: Sequence[float],
    seed: int,
    labels: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """Each sample's part, as an index into `shares`.

    The groups are shuffled and lined up by class. Each then goes to the part that lags furthest
    behind its share, so that every class is dealt out evenly.
    """
    groups = torch.arange(size) if groups is None else groups.unique(return_inverse=True)[1]
    sizes = groups.bincount().tolist()
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(seed))
    if labels is not None:
        order = order[_main_labels(labels, groups)[order].argsort(stable=True)]

    parts, counts = [0] * len(sizes), [0] * len(shares)
    lagging = sorted((0.5 / share, part) for part, share in enumerate(shares))
    for group in order.tolist():
        parts[group] = part = lagging[0][1]
        counts[part] += sizes[group]
        heapq.heapreplace(lagging, ((counts[part] + 0.5) / shares[part], part))
    return torch.tensor(parts, dtype=torch.long)[groups]


def _main_labels(labels: Tensor, groups: Tensor) -> Tensor:
    """The rank of each group's most frequent label."""
    kinds, ranks = labels.unique(return_inverse=True)
    pairs, counts = (groups * len(kinds) + ranks).unique(return_counts=True)
    scores = counts * len(kinds) + pairs % len(kinds)
    best = torch.zeros(int(groups.max()) + 1, dtype=torch.long)
    return best.scatter_reduce(0, pairs // len(kinds), scores, "amax") % len(kinds)
