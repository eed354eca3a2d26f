"""Batches of any shape: tensors in dicts, tuples, lists and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_leaves(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Applies `function` to every tensor, list of plain values, and other object.

    Containers keep their types. torch's pytree doesn't enter subclasses and dataclasses that
    nobody registered, and Lightning's `apply_to_collection` can't map frozen dataclasses.
    """
    if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)):
        return function(tree)
    if isinstance(tree, PackedSequence):  # its `batch_sizes` must stay on the host, as they are
        fields = {name: x for name, x in tree._asdict().items() if name != "batch_sizes"}
        return tree._replace(**{name: function(x) for name, x in fields.items() if x is not None})
    if isinstance(tree, Mapping):
        mapped = {key: map_leaves(function, value, is_leaf) for key, value in tree.items()}
        if type(tree) is dict or not hasattr(tree, "__setitem__"):
            return mapped
        subclass: Any = copy.copy(tree)
        for key, value in mapped.items():  # not update(): a Counter's adds
            subclass[key] = value
        return subclass
    if isinstance(tree, list | tuple) and not is_plain_list(tree):
        items = [map_leaves(function, item, is_leaf) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            value = map_leaves(function, getattr(tree, field.name), is_leaf)
            object.__setattr__(result, field.name, value)
        return result
    return function(tree)


def attribute_tensors(value: Any) -> list[Tensor]:
    """Returns the tensors that an object such as a graph holds in its attributes."""
    return [each for each in leaves(getattr(value, "__dict__", None)) if isinstance(each, Tensor)]


def map_attributes(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns a copy of such an object, in which the function has replaced those tensors."""
    if not attribute_tensors(value):
        return value
    result = copy.copy(value)
    vars(result).update(
        map_leaves(lambda x: function(x) if isinstance(x, Tensor) else x, vars(result))
    )
    return result


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def detached(tree: Any) -> Any:
    # Cloned, since a CUDA graph reuses its outputs' memory.
    return map_leaves(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, tree)


def on_host(tree: Any) -> Any:
    """Moves the tensors to the CPU. One that appears twice is copied once."""
    copies: dict[int, Tensor] = {}

    def fetch(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().cpu()
        return copies.get(id(leaf), leaf)

    return map_leaves(fetch, tree)


def without_numpy(tree: Any) -> Any:
    """Turns NumPy's scalars into Python's, which a checkpoint can load safely."""

    def convert(leaf: Any) -> Any:
        if type(leaf) in (list, tuple):
            return type(leaf)(map(convert, leaf))
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return map_leaves(convert, tree)


def is_plain_list(value: Any) -> bool:
    """Whether it holds only numbers, strings and such lists, and so counts as one leaf."""
    return isinstance(value, list | tuple) and all(
        isinstance(item, str | bytes | int | float) or is_plain_list(item) for item in value
    )
