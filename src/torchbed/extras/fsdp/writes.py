"""Finds a training step that writes to the gathered copies of its weights.

FSDP frees the copies, and the write is lost. One through `.data` shows in nothing but the values.
"""

from typing import Any

import torch
from torch import Tensor

from torchbed.engine.shards import is_sharded
from torchbed.extras.fsdp.tensors import own_range

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteCheck:
    """Compares checksums of this rank's rows of a unit. Its answer stays on the device."""

    def __init__(self, parameters: list[Any], mesh: Any, dtype: torch.dtype | None) -> None:
        self.parameters, self.dtype = parameters, dtype
        self.has_found = torch.zeros((), dtype=torch.bool, device=mesh.device_type)
        self._seen: list[Tensor] = []  # this update's checksums
        # Each parameter's own rows, as a slice of all its values. 8-bit floats can't be joined.
        self._slices: dict[int, slice] = {}
        for place, parameter in enumerate(parameters):
            rows, width = own_range(len(parameter), mesh), parameter.shape[1:].numel()
            if parameter.itemsize > 1:
                self._slices[place] = slice(rows.start * width, rows.stop * width)

    @torch.no_grad()
    def note_copies(self, copies: list[Tensor]) -> None:
        """At the end of the unit's forward pass."""
        if self._slices and not is_sharded(copies[0]):  # `state_dict` shards them again.
            rows = [copies[place].ravel()[own] for place, own in self._slices.items()]
            self._seen.append(_checksum(torch.cat(rows)))

    def end_update(self) -> None:
        """Before the optimizer's step. Each copy must have ended as its shard is."""
        if self._seen:
            self.has_found |= (torch.stack(self._seen) != self._of_shards()).any()
            self._seen = []

    @torch.no_grad()
    def _of_shards(self) -> Tensor:
        flat = torch.cat([self.parameters[place].to_local().ravel() for place in self._slices])
        return _checksum(flat.to(self.dtype or flat.dtype))


def _checksum(flat: Tensor) -> Tensor:
    """The sum of the bits, which shows the smallest change, and takes NaN for a number."""
    dtype = _INTEGERS[flat.itemsize]
    return flat.view(dtype).sum(dtype=dtype)
