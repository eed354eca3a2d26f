"""Reads the samples of a user's `Dataset` before the training, to find copies among them."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch.utils.data import Subset, TensorDataset

from torchbed.data import hashes
from torchbed.engine import BatchedDataset, UsageError
from torchbed.engine.loading import BatchLoader, Workers
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted

log = logging.getLogger(__name__)

SAMPLES_AT_ONCE = 64
SAY_EVERY = 15  # seconds
FIRST_SAMPLES, FIRST_BYTES = 20_000, 64_000_000  # what `hash_first_samples` reads at most
TO_SKIP = "Give a data.val, or set data.independent_repeats=true if it has no copies."


def hash_samples(dataset: Any, num_workers: int) -> np.ndarray | None:
    """Hashes every sample. Returns None if they come out differently each time."""
    if (found := _hash_tensors(dataset)) is not None:
        return found
    if not np.array_equal(next(_read(dataset, 0))[0], next(_read(dataset, 0))[0]):
        log.warning(
            "data.train changes its samples at each reading, as with a random generator of its "
            "own, so copies can't be found. Draw from the global generators, or give a data.val."
        )
        return None
    parts, done, due = [], 0, time.monotonic() + SAY_EVERY
    for hashed, _ in _read(dataset, num_workers):
        parts.append(hashed)
        done += len(hashed)
        if signals.received:
            raise Interrupted(signals.received)
        if time.monotonic() > due:
            due = time.monotonic() + SAY_EVERY
            log.info("Looking for copies in data.train: %d/%d. %s", done, len(dataset), TO_SKIP)
    return np.concatenate(parts)


def hash_first_samples(dataset: Any) -> np.ndarray:
    """Hashes as many samples as are quick to read."""
    if (found := _hash_tensors(dataset)) is not None:
        return found
    parts, count, total = [np.zeros(0, np.uint64)], 0, 0
    with suppress(_NotComparable):  # Nothing is held out by these hashes.
        for hashed, size in _read(dataset, num_workers=0):
            parts.append(hashed)
            count, total = count + len(hashed), total + size
            if count >= FIRST_SAMPLES or total >= FIRST_BYTES:
                break
    return np.concatenate(parts)


def values_of(dataset: Any, name: str, key: str) -> list[Any]:
    """The attribute that `key` names, which has a value for each sample."""
    values: Any = getattr(dataset, name, None)
    if not hasattr(values, "__len__") or len(values) != len(dataset):
        raise UsageError(
            f"{key}={name}: give data.train an attribute {name}, with a value for each of its "
            f"{len(dataset):,} samples."
        )
    return values.tolist() if hasattr(values, "tolist") else list(values)


class _NotComparable(UsageError):
    """A sample holds an object that can't be pickled."""


def _hash_tensors(dataset: Any) -> np.ndarray | None:
    """The quick way for a `TensorDataset`. Its hashes don't compare with those of other sets."""
    if type(dataset) is Subset:
        whole = _hash_tensors(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    kind = type(dataset)
    if (kind.__getitem__, kind.__len__) != (TensorDataset.__getitem__, TensorDataset.__len__):
        return None
    if not all(type(each) is Tensor and each.layout == strided for each in dataset.tensors):
        return None
    return hashes.of_fields({str(n): hashes.of_rows(x) for n, x in enumerate(dataset.tensors)})


def _read(dataset: Any, num_workers: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yields some samples' hashes at a time, with their size in bytes.

    All samples get one seed, so that random augmentation leaves copies alike.
    """
    step = 1 if isinstance(dataset, BatchedDataset) else SAMPLES_AT_ONCE
    pieces = (range(len(dataset))[start : start + step] for start in range(0, len(dataset), step))
    requests = (([*piece], [0] * len(piece)) for piece in pieces)
    loader = BatchLoader(dataset, _hash_each)
    if loader.is_batched:
        yield from (_hash_each([batch]) for batch in map(loader.load, requests))
    elif not num_workers:
        yield from map(loader.load, requests)
    else:
        for loaded in Workers(loader, num_workers, pin_memory=False).load(requests):
            if isinstance(loaded, UsageError):
                raise loaded
            yield loaded


def _hash_each(samples: list[Any]) -> tuple[np.ndarray, int]:
    try:
        contents = list(map(hashes.as_bytes, samples))
    except Exception as error:  # Pickling a user's object may raise anything.
        problem = f"The samples of data.train can't be compared: {error}."
        raise _NotComparable(f"{problem} {TO_SKIP}") from None
    return hashes.of_bytes(contents), sum(map(len, contents))
