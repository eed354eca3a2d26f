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
from torchbed.utils.nested import nodes


def is_map_style(split: Any) -> bool:
    indexed = hasattr(split, "__getitem__") and hasattr(split, "__len__")
    return indexed and not isinstance(split, list | tuple | IterableDataset)


def is_stream(split: Any) -> bool:
    """Whether iterating it may have an effect: it is no data set, loader of one, or list."""
    is_loader_of_set = isinstance(split, DataLoader) and is_map_style(split.dataset)
    return not (is_map_style(split) or is_loader_of_set or isinstance(split, list | tuple))


def has_state(source: Any) -> bool:
    """Whether the source can resume by `load_state_dict`.

    Not torchdata's loader over a stream without state: it replays, and miscounts the second time.
    """
    is_loader_of_stream = isinstance(source, DataLoader) and is_stream(source)
    parts = [source, source.dataset] if is_loader_of_stream else [source]
    return all(hasattr(part, "load_state_dict") for part in parts)


def iterator_has_state(source: Any) -> bool:
    """For torchdata's loader, once it runs: whether its stream keeps a state in its iterator."""
    if not (isinstance(source, DataLoader) and hasattr(source, "state_dict")):
        return False
    found = nodes(source.state_dict())
    return any(node.get("dataset_iter_state") is not None for _, node in found)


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
