"""The state of users' callbacks and data: NumPy's values in it, and what differs between ranks."""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, serialization

from torchbed.engine.containers import map_leaves
from torchbed.engine.modules import is_plain
from torchbed.engine.shards import is_sharded
from torchbed.utils.errors import UsageError

NUMPY = "$numpy"  # A dict with this key stands for an array or a scalar of NumPy's.
Difference = tuple[list[Any], Any]  # the keys that lead to a place in nested dicts, and its value


def pack_numpy(tree: Any) -> Any:
    """Puts NumPy's values into a form that a checkpoint can load safely, with their dtypes."""

    def pack(leaf: Any) -> Any:
        if type(leaf) in (list, tuple):  # `map_leaves` takes a list of float64 for plain numbers.
            return type(leaf)(map(pack, leaf))
        if isinstance(leaf, np.number | np.bool_):
            return {NUMPY: leaf.dtype.str, "value": leaf.item()}
        if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
            np.save(file := io.BytesIO(), leaf)
            return {NUMPY: "npy", "value": torch.frombuffer(file.getbuffer(), dtype=torch.uint8)}
        return leaf

    return map_leaves(pack, tree)


def unpack_numpy(tree: Any) -> Any:
    def is_packed(node: Any) -> bool:
        return type(node) is dict and NUMPY in node

    def unpack(leaf: Any) -> Any:
        if not is_packed(leaf):
            return leaf
        if leaf[NUMPY] == "npy":
            return np.load(io.BytesIO(leaf["value"].numpy()))
        return np.dtype(leaf[NUMPY]).type(leaf["value"])

    return map_leaves(unpack, tree, is_packed)


def refuse_unsaveable(owner: str, state: Any) -> None:
    """Saves the state to memory, without its tensors, to see whether it could be loaded safely."""
    rest = map_leaves(lambda x: None if isinstance(x, Tensor) else x, pack_numpy(state))
    try:
        serialization.save(rest, file := io.BytesIO())
    except Exception as error:  # Pickling a user's object may raise anything.
        raise unsaveable(f"The state of {owner}", [f"an object ({error})"]) from None
    file.seek(0)
    with without_registered_classes():
        if unsafe := serialization.get_unsafe_globals_in_checkpoint(file):
            raise unsaveable(f"The state of {owner}", unsafe)


@contextmanager
def without_registered_classes() -> Iterator[None]:
    """Importing a library may declare classes safe to load. A file's reader may not import it."""
    registered = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        yield
    finally:
        serialization.add_safe_globals(registered)


def unsaveable(owner: str, kinds: list[str]) -> UsageError:
    return UsageError(
        f"{owner} holds {', '.join(sorted(kinds))}, which a checkpoint can't load safely. Keep "
        "only tensors, NumPy arrays of numbers or text, and plain Python values in it."
    )


def outline(tree: Any) -> Any:
    """The tree with a checksum in place of each tensor, which ranks can send to each other."""

    def checksum(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if is_sharded(leaf):
            return None  # Its strategy saves each rank's rows.
        if not is_plain(leaf):
            return math.nan  # It equals no other rank's.
        copy = torch.empty(leaf.shape, dtype=leaf.dtype).copy_(leaf.detach())
        return tuple(leaf.shape), zlib.crc32(copy.flatten().view(torch.uint8).numpy().data)

    return map_leaves(checksum, tree)


def differences(tree: Any, own: Any, mains: Any) -> Iterator[Difference]:
    """The parts of this rank's tree that differ from the main rank's, by their two outlines."""
    is_dict = isinstance(own, dict) and NUMPY not in own  # A packed value is replaced whole.
    if is_dict and isinstance(mains, dict) and list(own) == list(mains):
        for key in own:
            for keys, value in differences(tree[key], own[key], mains[key]):
                yield [key, *keys], value
    elif own != mains:
        yield [], tree


def with_differences(tree: Any, found: list[Difference]) -> Any:
    """Turns the main rank's tree into another rank's. It may change the tree in place."""
    holder = {"": tree}
    for keys, value in found:
        *outer, last = ["", *keys]
        node = holder
        for key in outer:
            node = node[key]
        node[last] = value
    return holder[""]
