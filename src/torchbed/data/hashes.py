"""A 64-bit hash for each sample, by which copies are found and a later start knows it again.

Checkpoints store these. After a change here, their samples would pass for new ones.
"""

import hashlib
import io
import os
import pickle
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbed.engine.order import scramble

WORDS_AT_ONCE = 2**15  # So many fit into the processor's cache.
PROBE = 1024  # bytes, at a file's start, middle and end


def of_bytes(contents: Iterable[bytes]) -> np.ndarray:
    digests = b"".join(hashlib.blake2b(each, digest_size=8).digest() for each in contents)
    return np.frombuffer(digests, "<u8").copy()


def of_texts(texts: Iterable[str]) -> np.ndarray:
    return of_bytes(text.encode(errors="surrogatepass") for text in texts)


def of_numbers(values: np.ndarray) -> np.ndarray:
    """Equal numbers get one hash, and so do all NaNs."""
    return np.where(np.isnan(values), np.nan, values + 0.0).astype(np.float64).view(np.uint64)


def of_fields(fields: dict[str, np.ndarray]) -> np.ndarray:
    """Joins the hashes of the samples' named parts, in whatever order those come."""
    pairs = zip(of_texts(fields).tolist(), fields.values(), strict=True)
    return reduce(np.add, (scramble(values ^ (values >> 32), key) for key, values in pairs))


def of_rows(tensor: Tensor) -> np.ndarray:
    """Hashes each entry along the first dimension."""
    hashes, width = [], tensor[:1].nbytes
    keys = scramble(np.arange(-(-width // 8), dtype=np.uint64), 0)
    for rows in tensor.split(1 + WORDS_AT_ONCE * 8 // max(width, 1)):
        padded = np.pad(_bytes_of(rows).reshape(len(rows), width), [(0, 0), (0, -width % 8)])
        words = padded.view("<u8")
        hashes.append(scramble(words ^ (words >> 32) ^ keys, 0).sum(1))
    return np.concatenate(hashes)


def of_files(paths: Sequence[str]) -> np.ndarray:
    """Reads three pieces of each file, and the whole only where those agree with another's."""
    hashes = of_bytes(_read(path, is_whole=False) for path in paths)
    counts = Counter(hashes.tolist())
    twins = [place for place, each in enumerate(hashes.tolist()) if counts[each] > 1]
    hashes[twins] = of_bytes(_read(paths[place], is_whole=True) for place in twins)
    return hashes


def as_bytes(sample: Any) -> bytes:
    """Equal for samples with equal values, wherever those lie in memory."""
    pickler = _ValuePickler(file := io.BytesIO(), protocol=5)
    pickler.fast = True  # Otherwise the bytes tell whether two parts are one object.
    pickler.dump(sample)
    return file.getvalue()


class _ValuePickler(pickle.Pickler):
    """Its output is never loaded, so `tuple` merely stands in for a constructor."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple, (tuple(value.shape), _bytes_of(value.to_dense()).tobytes())
        if isinstance(value, np.ndarray | np.generic):
            return tuple, (
                value.shape,
                value.tolist() if value.dtype.hasobject else value.tobytes(),
            )
        return NotImplemented


def _bytes_of(tensor: Tensor) -> np.ndarray:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.view(-1).view(torch.uint8).numpy()


def _read(path: str, is_whole: bool) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if is_whole or size <= 3 * PROBE:
                return file.read()
            pieces = [str(size).encode()]
            for start in (0, size // 2, size - PROBE):
                file.seek(start)
                pieces.append(file.read(PROBE))
            return b"".join(pieces)
    except OSError:  # Loading the sample reports that.
        return os.fsencode(path)
