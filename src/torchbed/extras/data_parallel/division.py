"""Cuts a batch of any layout into one part for each device, for `trainer=dp`."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from torchbed.engine.containers import map_leaves
from torchbed.engine.feeds.counting import count_samples, may_be_samples
from torchbed.utils.errors import warn_once


def divide(batch: Any, devices: list[torch.device], samples: int | None = None) -> list[Any]:
    """Splits the batch evenly. BatchNorm can't take a lone sample, so devices may stay idle.

    `samples` is how many the batch holds, where that is known from elsewhere.
    """
    size, is_guessed = count_samples(batch)

    def is_whole(value: Any) -> bool:
        """What is cut as one, such as a list of images, rather than field by field."""
        is_list = may_be_samples(value, is_whole_batch=value is batch) and len(value) == size
        return is_list or isinstance(value, PackedSequence)

    fields: list[Any] = []
    map_leaves(fields.append, batch, is_whole)
    is_clear = not is_guessed and samples in (None, size) and all(_can_cut(x, size) for x in fields)
    active = max(1, min(len(devices), size // 2))
    if active > 1 and not is_clear:
        warn_once(
            "trainer=dp can't tell how to divide these batches, so one GPU takes them whole. "
            "Put the samples first in each tensor, or use trainer=ddp."
        )
    if active == 1 or not is_clear:
        return [move_to(devices[0], batch)]
    bounds = pairwise([0, *accumulate(even_counts(size, active))])
    parts = [map_leaves(partial(_cut, size=size, own=slice(*x)), batch, is_whole) for x in bounds]
    return [move_to(device, part) for part, device in zip(parts, devices, strict=False)]


def even_counts(size: int, parts: int) -> list[int]:
    return [size * (index + 1) // parts - size * index // parts for index in range(parts)]


def move_to(device: torch.device, tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)


def _can_cut(field: Any, size: int) -> bool:
    """Not if time comes first, nor an object such as a graph."""
    if getattr(field, "ndim", 0) > 1:
        return field.shape[0] == size or field.shape[1] != size
    return isinstance(field, Tensor | PackedSequence) or not hasattr(field, "to")


def _cut(leaf: Any, size: int, own: slice) -> Any:
    if isinstance(leaf, PackedSequence):
        return pack_sequence(unpack_sequence(leaf)[own], enforce_sorted=False)
    is_sized = isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0
    if not (is_sized and len(leaf) == size):
        return leaf
    part = leaf[own]
    # torchvision's images and masks come out of indexing as plain tensors.
    is_plain_now = isinstance(leaf, Tensor) and type(part) is not type(leaf) and not vars(leaf)
    return part.as_subclass(type(leaf)) if is_plain_now else part
