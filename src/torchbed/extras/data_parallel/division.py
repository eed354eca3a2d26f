"""Cuts a batch of any layout into one part for each device, for `trainer=dp`."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from torchbed.engine.containers import map_leaves
from torchbed.utils.errors import warn_once


def divide(batch: Any, devices: list[torch.device], size: int | None) -> list[Any]:
    """Splits a batch of `size` samples evenly. No device gets a lone one, for BatchNorm's sake."""
    if size is None:
        return _whole(batch, devices)

    def is_whole(value: Any) -> bool:
        """What is cut as one, such as a list of images, rather than field by field."""
        is_list = type(value) is list or (type(value) is tuple and value is not batch)
        return (is_list and len(value) == size) or isinstance(value, PackedSequence)

    fields: list[Any] = []
    map_leaves(fields.append, batch, is_whole)
    if (active := min(len(devices), size // 2)) < 2:
        return [move_to(devices[0], batch)]
    if not all(_can_cut(x, size) for x in fields) or not any(_has(x, size) for x in fields):
        return _whole(batch, devices)
    bounds = pairwise([0, *accumulate(even_counts(size, active))])
    parts = [map_leaves(partial(_cut, size=size, own=slice(*x)), batch, is_whole) for x in bounds]
    return [move_to(device, part) for part, device in zip(parts, devices, strict=False)]


def even_counts(size: int, parts: int) -> list[int]:
    return [size * (index + 1) // parts - size * index // parts for index in range(parts)]


def move_to(device: torch.device, tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)


def _whole(batch: Any, devices: list[torch.device]) -> list[Any]:
    warn_once(
        "trainer=dp can't tell how to divide these batches, so one GPU takes them whole. "
        "Put the samples first in each tensor, or use trainer=ddp."
    )
    return [move_to(devices[0], batch)]


def _has(field: Any, size: int) -> bool:
    """Whether it has an entry for each sample."""
    is_sized = isinstance(field, list | tuple) or getattr(field, "ndim", 0) > 0
    return isinstance(field, PackedSequence) or (is_sized and len(field) == size)


def _can_cut(field: Any, size: int) -> bool:
    """Not if time comes first, nor an object such as a graph, nor what may be views of a batch."""
    if type(field) in (list, tuple):
        shapes = {getattr(each, "shape", ()) for each in field}
        return len(shapes) != 1 or shapes.pop()[:1] != (size,)
    if getattr(field, "ndim", 0) > 1:
        return field.shape[0] == size or field.shape[1] != size
    return isinstance(field, Tensor | PackedSequence) or not hasattr(field, "to")


def _cut(leaf: Any, size: int, own: slice) -> Any:
    if isinstance(leaf, PackedSequence):
        return pack_sequence(unpack_sequence(leaf)[own], enforce_sorted=False)
    if not _has(leaf, size):
        return leaf
    part = leaf[own]
    # torchvision's images and masks come out of indexing as plain tensors.
    is_plain_now = isinstance(leaf, Tensor) and type(part) is not type(leaf) and not vars(leaf)
    return part.as_subclass(type(leaf)) if is_plain_now else part
