"""Describes a run's data, so that a reproduction can tell whether it had the same.

No sample is loaded: a data set may keep a state or a generator, which that would change.
"""

import os
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchbed.engine import Data
from torchbed.utils.nested import flatten, is_below, lookup

MOST_BYTES = 64_000_000  # of each array or file
MOST_FILES = 5000  # of each folder
DEPTH = 6  # a loader of a subset of a concatenation, and so on


def fingerprint(data: Data, config: dict[str, Any]) -> dict[str, str]:
    """A checksum of the arrays that each split holds, and of each path in the config's data."""
    found, known = {}, dict[int, int]()
    for name in ("train", "val", "test"):
        if arrays := list(_arrays(getattr(data, name, None), DEPTH)):
            known |= {id(array): _of_array(array) for array in arrays if id(array) not in known}
            checksums = repr([known[id(array)] for array in arrays])
            found[f"the {name} split"] = f"{zlib.crc32(checksums.encode()):08x}"
    for key, value in flatten(config).items():
        is_path = isinstance(value, str) and value != lookup(config, "paths.data_dir")
        if is_path and is_below(key, ["data", "weights_path"]) and os.path.exists(value):
            found[key] = _of_folder(value) if os.path.isdir(value) else _of_file(value)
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


def _of_file(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # reading a pipe would empty it
        return "not read"
    with open(path, "rb") as file:
        return f"{os.path.getsize(path):,} bytes, {zlib.crc32(file.read(MOST_BYTES)):08x}"


def _of_folder(top: str) -> str:
    """Of the names and sizes of its first files."""
    files = list(islice(_files(top), MOST_FILES))
    count = f"{len(files):,}{' or more' if len(files) == MOST_FILES else ''}"
    return f"{count} files, {zlib.crc32(ascii(files).encode()):08x}"


def _files(top: str) -> Iterator[tuple[str, int]]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(path := os.path.join(folder, name)):
                yield path.removeprefix(top), os.path.getsize(path)
