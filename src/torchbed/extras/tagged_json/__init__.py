"""Plain Python values as JSON, with their types kept. What JSON lacks is `{"$": TYPE, ...}`."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbed.utils.errors import UsageError

_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "Size": torch.Size,
    "bytes": bytes,
    "bytearray": bytearray,
}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_FROM_TEXT: dict[str, Any] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "dtype": _DTYPES.__getitem__,
}


def encode(value: Any, path: str, describe: Callable[[str, Tensor], Any]) -> Any:
    """`describe` gets each tensor with its dotted path, and returns what stands in its place."""

    def inner(key: object, item: Any) -> Any:
        return encode(item, f"{path}.{key}" if path else str(key), describe)

    kind, name = type(value), type(value).__name__
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, Tensor):
        return {"$": "Tensor", "value": inner("", describe(path, value))}
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: inner(key, item) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return {"$": name, "value": [[inner("", k), inner(k, x)] for k, x in value.items()]}
    if kind is list or kind in _COLLECTIONS.values():
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if kind is list else {"$": name, "value": items}
    if kind in (float, complex, torch.device, torch.dtype):
        return {"$": name, "value": str(value)}
    raise UsageError(
        f"A state_dict holds {kind.__module__}.{name} as {path}, which a checkpoint can't load "
        "safely. Keep only tensors and plain Python values in it."
    )


def decode(node: Any, tensor: Callable[[Any], Any]) -> Any:
    """`tensor` gets what `describe` returned."""
    if isinstance(node, list):
        return [decode(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode(item, tensor) for key, item in node.items()}
    name, value = node["$"], decode(node["value"], tensor)
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(value))
    return {"Tensor": tensor, **_COLLECTIONS, **_FROM_TEXT}[name](value)
