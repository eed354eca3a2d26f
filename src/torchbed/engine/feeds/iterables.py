"""Looking into a user's loader or iterable without disturbing it."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from torchbed.engine import rng
from torchbed.engine.containers import leaves


def has_state(source: Any) -> bool:
    """Whether the source can resume by `load_state_dict`.

    Not torchdata's loader over a stream without state: it replays, and miscounts the second time.
    """
    if not hasattr(source, "load_state_dict"):
        return False
    dataset = source.dataset if isinstance(source, DataLoader) else None
    if not isinstance(dataset, IterableDataset) or hasattr(dataset, "load_state_dict"):
        return True
    with rng.isolated(0):
        return hasattr(iter(dataset), "load_state_dict")


def peek(split: Any, items: int) -> list[Any]:
    """The first items of an iterable, leaving it and the random generators as they were."""
    if isinstance(split, Iterator):
        return []
    with rng.isolated(0), rewinding(split, has_state(split)):
        return list(islice(split, items))


@contextmanager
def rewinding(source: Any, stateful: bool) -> Iterator[None]:
    """Leaves the source as it was. Its generator may be the training loader's too."""
    generators = [(each, each.get_state()) for each in generators_of(source, stateful)]
    state = source.state_dict() if stateful else None
    try:
        yield
    finally:
        for generator, before in generators:
            generator.set_state(before)
        if state is not None:
            source.load_state_dict(state)


def parts_of(source: Any) -> list[Any]:
    """A loader with its data set and samplers, or None for those that it lacks."""
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (source, batch_sampler))
    return [source, getattr(source, "dataset", None), batch_sampler, *samplers]


def generators_of(source: Any, stateful: bool) -> list[torch.Generator]:
    """The generators that decide its order. A stateful source saves them itself."""
    if stateful:
        return []
    found = [getattr(owner, "generator", None) for owner in parts_of(source)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def fingerprint(items: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves(items):
        plain = leaf.tolist() if hasattr(leaf, "tolist") else leaf
        text = re.sub(r" at 0x\w+", "", repr(plain))  # an address differs from rank to rank
        digest.update(plain.tobytes() if hasattr(plain, "tobytes") else text.encode())
    return digest.hexdigest()
