"""Tells whether a `Dataset` has changed, so that workers with a copy of it can be kept."""

import io
import pickle
import zlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbed.utils.sources import is_users_module

LARGEST_CHECKED = 2**25  # bytes; for more, starting new workers is as quick as a checksum


def checksum_of(value: Any) -> int | None:
    """Covers all that the value holds, and the global variables that its code names.

    It is None if that is too much, or can't be pickled.
    """
    file = _ChecksumFile()
    try:
        _ContentPickler(file).dump(value)
    except Exception:  # Pickling a user's object may raise anything.
        return None
    return file.checksum


class _ContentPickler(pickle.Pickler):
    """Its output is never loaded, so `hash` merely stands in for a constructor."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.seen: set[Any] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray) and value.nbytes > LARGEST_CHECKED:
            raise OverflowError
        if isinstance(value, Tensor):
            return hash, (value.detach().cpu().flatten().view(torch.uint8).numpy(), [*value.shape])
        if isinstance(value, FunctionType | type | ModuleType):
            variables = [] if value in self.seen else _variables_of(value)
            self.seen.add(value)
            return hash, (id(value), variables)
        return NotImplemented


def _variables_of(code: FunctionType | type | ModuleType) -> list[Any]:
    """Of a library's code, this takes only closures and plain constants."""
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    is_users = is_users_module(name)
    if isinstance(code, FunctionType):
        names = _names_in(code.__code__) if is_users else []
        named = [code.__globals__[each] for each in names if each in code.__globals__]
        return [*named, *(cell.cell_contents for cell in code.__closure__ or ())]
    if not is_users:
        return [repr([each for each in vars(code).values() if isinstance(each, int | float | str)])]
    members = [
        each.fget if isinstance(each, property) else getattr(each, "__func__", each)
        for key, each in vars(code).items()
        if not key.startswith(("__", "_abc_")) or isinstance(each, FunctionType)
    ]
    return [*getattr(code, "__bases__", ()), *members]


def _names_in(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


class _ChecksumFile(io.RawIOBase):
    checksum = size = 0

    def write(self, chunk: Any) -> int:
        self.size += (length := memoryview(chunk).nbytes)
        if self.size > LARGEST_CHECKED:
            raise OverflowError
        self.checksum = zlib.crc32(chunk, self.checksum)
        return length
