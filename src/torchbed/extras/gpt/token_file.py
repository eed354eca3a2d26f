"""Where the ids lie in a file of tokens: a bare .bin, one of llm.c, or a .npy."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbed.engine import UsageError

LLM_C_DTYPES = {20240520: "uint16", 20240801: "uint32"}  # by the first number of llm.c's header
LLM_C_HEADER = 1024  # bytes


class Span(NamedTuple):
    """Tokens that follow each other in a file."""

    path: Path
    dtype: np.dtype[Any]
    offset: int  # in bytes
    size: int

    def cut(self, start: int, stop: int) -> "Span":
        size = min(stop, self.size) - start
        return self._replace(offset=self.offset + start * self.dtype.itemsize, size=size)

    def read(self) -> np.ndarray:
        # Mapped anew each time: a lasting map would keep all that was read in this process.
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,)).astype(np.int64)


def open_tokens(path: Path, dtype: str | None) -> Span:
    if path.suffix == ".npy":
        return _open_npy(path)
    if path.suffix != ".bin":
        raise UsageError(f"{path} is no .bin or .npy file of tokens. For a text, use data=text.")
    magic = np.fromfile(path, "<u4", count=1)
    stated = LLM_C_DTYPES.get(magic[0]) if magic.size else None
    if not stated:
        _check_width(path, dtype)
    kind, offset = np.dtype(stated or dtype or "uint16"), LLM_C_HEADER if stated else 0
    size, spare = divmod(path.stat().st_size - offset, kind.itemsize)
    if spare or size < 0:
        raise UsageError(f"{path} is cut short, or is not {kind}. Check data.dtype.")
    return Span(path, kind, offset, size)


def _check_width(path: Path, dtype: str | None) -> None:
    """Read too narrowly, ids gain zeros between them, which would lower the loss."""
    own = np.dtype(dtype or "uint16")
    largest_id = 256**own.itemsize if dtype else 2**20
    for wider in map(np.dtype, ("int64", "uint32", "uint16")):
        start = np.fromfile(path, wider, count=4096)
        are_ids = start.any() and start.min() >= 0 and int(start.max()) < largest_id
        if wider.itemsize > own.itemsize and are_ids:
            raise UsageError(f"{path} looks like {wider}, not {own}. Set data.dtype to what it is.")


def _open_npy(path: Path) -> Span:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError):
        raise UsageError(f"{path} is cut short, or holds no plain array. Save it anew.") from None
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise UsageError(f"{path} holds {array.dtype} shaped {array.shape}. Save one row of ids.")
    return Span(path, array.dtype, array.offset, array.size)
