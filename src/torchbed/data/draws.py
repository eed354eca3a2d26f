"""The random draws that `splits.py` chooses among. A change to one changes users' splits."""

import heapq
import random
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch

from torchbed.engine import rng
from torchbed.engine.order import scramble

BLOCK = 256  # neighbours, of which a computed split holds out its share
MOST_TRADED = 6000  # Only so many of the weightiest groups are traded. Chance evens out the rest.
TRADED_AT_ONCE = 300
PASSES = 3


def at_random(size: int, count: int, seed: int) -> np.ndarray:
    """Whether each sample is among `count` random ones."""
    is_held = np.zeros(size, dtype=bool)
    is_held[_shuffled(size, seed)[:count]] = True
    return is_held


def per_class(labels: np.ndarray, names: Sequence[str], fraction: float, seed: str) -> np.ndarray:
    """Whether each sample is held out. A class gives at least one, but never its last."""
    is_held = np.zeros(len(labels), dtype=bool)
    for label, name in enumerate(names):
        own = np.flatnonzero(labels == label)
        count = min(max(1, round(len(own) * fraction)), len(own) - 1)
        generator = random.Random(f"{seed} {name}".encode(errors="backslashreplace"))
        # Only random() is promised to stay the same across Python versions.
        is_held[own[np.argsort([generator.random() for _ in own], kind="stable")[:count]]] = True
    return is_held


def deal(
    groups: np.ndarray, labels: np.ndarray | None, shares: Sequence[float], seed: int
) -> np.ndarray:
    """Each group's part, as an index into `shares`. `groups` numbers each sample's, from 0.

    The groups are shuffled and lined up by their most frequent class. Each then goes to the part
    that lags furthest behind its share, so that every class is dealt out evenly.
    """
    order = _shuffled(int(groups.max()) + 1, seed)
    if labels is not None:
        order = order[_main_labels(labels, groups)[order].argsort(kind="stable")]
    if len(order) == len(groups):
        return _deal_singles(order, shares)

    sizes = np.bincount(groups).tolist()
    parts, counts = [0] * len(sizes), [0] * len(shares)
    lagging = sorted((0.5 / share, part) for part, share in enumerate(shares))
    for group in order.tolist():
        parts[group] = part = lagging[0][1]
        counts[part] += sizes[group]
        heapq.heapreplace(lagging, ((counts[part] + 0.5) / shares[part], part))
    return np.array(parts, dtype=np.int64)


def _deal_singles(order: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """The same result as the loop in `deal`, at once, where each group is one sample."""
    lengths = [int(len(order) * share / sum(shares)) + len(shares) for share in shares]
    turns = [(np.arange(n) + 0.5) / share for n, share in zip(lengths, shares, strict=True)]
    in_turn = np.concatenate(turns).argsort(kind="stable")[: len(order)]
    parts = np.empty_like(order)
    parts[order] = np.repeat(np.arange(len(shares)), lengths)[in_turn]
    return parts


def even_out(
    parts: np.ndarray, groups: np.ndarray, labels: np.ndarray, shares: Sequence[float], seed: int
) -> None:
    """Trades groups between the parts that `deal` gave, until each has its share of each class."""
    labels = np.unique(labels, return_inverse=True)[1]
    totals = np.bincount(labels)
    # A sample weighs its part of its class. Whole numbers give the same sums on every machine.
    weights = 2**26 // totals
    excess = -np.outer(np.divide(shares, sum(shares)), totals * weights).astype(np.int64)
    np.add.at(excess, (parts[groups], labels), weights[labels])

    order = _shuffled(len(parts), seed)
    by_weight = np.argsort(-np.bincount(groups, weights[labels])[order], kind="stable")
    traded = order[by_weight][:MOST_TRADED]
    is_traded = np.isin(groups, traded)
    groups, labels = groups[is_traded], labels[is_traded]
    for start in [*range(0, len(traded), TRADED_AT_ONCE)] * PASSES:
        is_chosen = np.isin(groups, chosen := np.sort(traded[start : start + TRADED_AT_ONCE]))
        held = np.zeros((len(chosen), len(totals)), dtype=np.int64)
        places = np.searchsorted(chosen, groups[is_chosen]), labels[is_chosen]
        np.add.at(held, places, weights[labels[is_chosen]])
        parts[chosen] = _trade(parts[chosen], held, excess, shares)


def _trade(
    parts: np.ndarray, held: np.ndarray, excess: np.ndarray, shares: Sequence[float]
) -> np.ndarray:
    """Makes the best swap between two parts, for as long as one lowers the squared excesses.

    `held` has each group's weight of each class, and `excess` each part's beyond its share.
    """
    # Each pair of parts gets an empty group, against which a swap is a plain move.
    held = np.concatenate([held, np.zeros_like(held[:1])])
    products = held @ held.T
    distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    is_improving = True
    while is_improving:
        is_improving = False
        for a, b in combinations(range(len(shares)), 2):
            of_a, of_b = (np.append(np.flatnonzero(parts == x), -1) for x in (a, b))
            pull = held @ excess[a] / shares[a] - held @ excess[b] / shares[b]
            spread = distances[np.ix_(of_a, of_b)] * (1 / shares[a] + 1 / shares[b])
            gains = 2 * (pull[of_a, None] - pull[of_b]) - spread
            if len(of_a) == 2:  # A part keeps its last group.
                gains[:, -1] = 0
            if len(of_b) == 2:
                gains[-1] = 0
            row, column = np.unravel_index(gains.argmax(), gains.shape)
            if gains[row, column] > 1e-6 * spread[row, column]:  # Less is a rounding error.
                is_improving, moved = True, held[of_a[row]] - held[of_b[column]]
                excess[a] -= moved
                excess[b] += moved
                parts[of_a[:-1][row : row + 1]], parts[of_b[:-1][column : column + 1]] = b, a
    return parts


def _shuffled(size: int, seed: int) -> np.ndarray:
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed)).numpy()


def _main_labels(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group's most frequent label, or a number that sorts alike."""
    if np.array_equal(groups, np.arange(len(groups))):
        return labels
    kinds, ranks = np.unique(labels, return_inverse=True)
    pairs, counts = np.unique(groups * len(kinds) + ranks, return_counts=True)
    best = np.zeros(groups.max() + 1, dtype=np.int64)
    np.maximum.at(best, pairs // len(kinds), counts * len(kinds) + pairs % len(kinds))
    return best % len(kinds)


class ComputedIndices:
    """One side of a split, in order, for a set that is too large to list.

    Each block holds out its samples with the lowest hashes.
    """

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
