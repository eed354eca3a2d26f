"""Looking into a user's loader or iterable without disturbing it."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from torchbed.engine import rng
from torchbed.engine.containers import leaves


def has_state(source: Any) -> bool:
    """Over a stream with no state, torchdata only replays, and miscounts from the second time."""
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
    with rng.isolated(0), rewinding(split):
        return list(islice(split, items))


@contextmanager
def rewinding(source: Any) -> Iterator[None]:
    """Leaves the source as it was. Its generator may be the training loader's too."""
    generators = generator_states(source)
    state = source.state_dict() if has_state(source) else None
    try:
        yield
    finally:
        set_generator_states(source, generators)
        if state is not None:
            source.load_state_dict(state)


def parts_of(source: Any) -> list[Any]:
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (source, batch_sampler))
    return [source, getattr(source, "dataset", None), batch_sampler, *samplers]


def _generators(source: Any) -> list[torch.Generator]:
    """The generators of a loader that has no state of its own."""
    owners = () if has_state(source) else parts_of(source)
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def generator_states(source: Any) -> list[Tensor]:
    return [generator.get_state() for generator in _generators(source)]


def set_generator_states(source: Any, states: list[Tensor]) -> None:
    for generator, state in zip(_generators(source), states, strict=False):
        generator.set_state(state)


def fingerprint(items: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in leaves(items):
        plain = leaf.tolist() if hasattr(leaf, "tolist") else leaf
        text = re.sub(r" at 0x\w+", "", repr(plain))  # an address differs from rank to rank
        digest.update(plain.tobytes() if hasattr(plain, "tobytes") else text.encode())
    return digest.hexdigest()
