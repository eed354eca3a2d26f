"""Finds a training step that writes to the gathered copies of its weights.

FSDP frees the copies, and the write is lost. One through `.data` shows in nothing but the values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbed.extras.fsdp.tensors import own_rows

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteCheck:
    """Compares checksums of this rank's rows of a unit. Its answer stays on the device."""

    def __init__(self, parameters: list[Any], mesh: Any, dtype: torch.dtype | None) -> None:
        self.parameters, self.mesh, self.dtype = parameters, mesh, dtype
        self.has_found = torch.zeros((), dtype=torch.bool, device=mesh.device_type)
        self._places = [n for n, x in enumerate(parameters) if x.itemsize > 1]  # `cat` needs that.
        self._seen: list[Tensor] = []  # this update's checksums of the copies
        self._copies, self._shards = _FlatViews(), _FlatViews()

    def note_copies(self, copies: list[Tensor]) -> None:
        """At the end of the unit's forward pass."""
        if self._places:
            chosen = [copies[place] for place in self._places]
            flat = self._copies.join(chosen, lambda each: own_rows(each, self.mesh))
            self._seen.append(_checksum(flat))

    @torch.no_grad()
    def end_update(self) -> None:
        """Before the optimizer's step. Each copy must have ended as its shard is."""
        if self._seen:
            shards = [self.parameters[place].to_local() for place in self._places]
            flat = self._shards.join(shards, lambda each: each)
            expected = _checksum(flat.to(self.dtype) if self.dtype else flat)
            for seen in self._seen:
                self.has_found |= seen != expected
            self._seen = []


class _FlatViews:
    """Making the views costs more than reading them, so they are kept while they are valid."""

    def __init__(self) -> None:
        self._storages: list[Any] = []
        self._views: list[Tensor] = []

    def join(self, tensors: list[Tensor], part: Callable[[Tensor], Tensor]) -> Tensor:
        storages = [each.untyped_storage() for each in tensors]
        if storages != self._storages:
            self._storages = storages
            self._views = [part(each.data).ravel() for each in tensors]
        return torch.cat(self._views)


def _checksum(flat: Tensor) -> Tensor:
    """The sum of the bits, which shows the smallest change, and takes NaN for a number."""
    dtype = _INTEGERS[flat.itemsize]
    return flat.view(dtype).sum(dtype=dtype)
