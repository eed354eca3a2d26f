"""Describes a run's data, so that it can be told whether another run had the same.

No sample is loaded: a data set may keep a state or a generator, which that would change.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchbed.engine import Data
from torchbed.utils.file_checksums import MOST_BYTES, of_paths

DEPTH = 6  # a loader of a subset of a concatenation, and so on


def fingerprint(data: Data, config: dict[str, Any]) -> dict[str, str]:
    """A checksum of the arrays that each split holds, and of each path in the config's data."""
    found = {
        f"the {name} split": x for name, x in of_splits(data, ("train", "val", "test")).items()
    }
    return found | of_paths(config, ["data", "weights_path"])


def of_splits(data: Data, names: Iterable[str]) -> dict[str, str]:
    found, known = {}, dict[int, int]()
    for name in names:
        if arrays := list(_arrays(getattr(data, name, None), DEPTH)):
            known |= {id(array): _of_array(array) for array in arrays if id(array) not in known}
            checksums = repr([known[id(array)] for array in arrays])
            found[name] = f"{zlib.crc32(checksums.encode()):08x}"
    return found


def _arrays(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif depth and isinstance(value, Dataset | DataLoader):
        yield from _arrays(vars(value), depth)
    elif depth and type(value) in (dict, list, tuple):
        for inner in islice(value.values() if isinstance(value, dict) else value, 50):
            yield from _arrays(inner, depth - 1)


def _of_array(array: Any) -> int:
    """Of its shape and its first rows."""
    if isinstance(array, np.ndarray):
        is_readable = not array.dtype.hasobject
    else:
        is_special = array.is_meta or array.is_quantized or array.is_nested
        is_readable = type(array) is torch.Tensor and array.layout == torch.strided
        is_readable = is_readable and not is_special
    if not (is_readable and array.nbytes):
        return 0
    rows = array[: len(array) * MOST_BYTES // array.nbytes] if array.ndim else array.reshape(1)
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
        rows = rows.view(torch.uint8).numpy() if rows.stride() == (1,) else np.empty(0)
    plain = np.ascontiguousarray(rows).view(np.uint8)
    return zlib.crc32(plain.data, zlib.crc32(repr(tuple(array.shape)).encode()))
