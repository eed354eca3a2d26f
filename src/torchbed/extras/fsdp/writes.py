"""Finds a training step that writes to its weights.

A write to a gathered copy is lost when FSDP frees it. A write to a shard races with its gather on
a GPU. torch notices neither, and a write through `.data` shows in nothing but the values.
"""

from typing import Any

import torch
from torch import Tensor

from torchbed.engine.shards import is_sharded, local
from torchbed.extras.fsdp.tensors import own_rows
from torchbed.utils.errors import UsageError

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteCheck:
    """Compares checksums of this rank's rows of a unit. Its answer stays on the device."""

    def __init__(self, parameters: list[Tensor], mesh: Any, dtype: torch.dtype | None) -> None:
        self.parameters, self.mesh, self.dtype = parameters, mesh, dtype
        self.has_found = torch.zeros((), dtype=torch.bool, device=mesh.device_type)

    @torch.no_grad()
    def start_update(self) -> None:
        self._rows = [local(each) for each in self.parameters]
        flat = self._joined(self._rows)
        self._before = _checksum(flat)
        self._gathered = _checksum(flat.to(self.dtype)) if self.dtype else self._before

    @torch.no_grad()
    def check_copies(self, copies: list[Tensor], name: str) -> None:
        """At the end of the unit's forward pass."""
        pairs = zip(copies, self.parameters, strict=True)
        if any(copy.requires_grad != parameter.requires_grad for copy, parameter in pairs):
            raise UsageError(
                f"Under trainer=fsdp, a step can't freeze or unfreeze the weights of {name}. Do "
                "that between steps, in a callback's on_step_end."
            )
        if not any(map(is_sharded, copies)):  # A call of `state_dict` has sharded them again.
            flat = self._joined([own_rows(each, self.mesh) for each in copies])
            self.has_found |= _checksum(flat) != self._gathered

    @torch.no_grad()
    def end_update(self) -> None:
        """Before the optimizer's step."""
        self.has_found |= _checksum(self._joined(self._rows)) != self._before

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        flat = [each.flatten() if each.itemsize > 1 else each.flatten().float() for each in tensors]
        return torch.cat(flat) if flat else self.has_found.new_zeros(0, dtype=torch.float32)


def _checksum(flat: Tensor) -> Tensor:
    """The sum of the bits, which shows the smallest change, and takes NaN for a number."""
    dtype = _INTEGERS[flat.itemsize]
    return flat.view(dtype).sum(dtype=dtype)
