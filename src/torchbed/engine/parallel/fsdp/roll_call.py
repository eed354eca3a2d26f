"""Lets ranks take different paths through a sharded network.

FSDP expects all ranks to run the same blocks in the same order. But a rank may skip a batch or a
block, have fewer batches to score, generate a longer text, or run the network alone in a callback.
So each of FSDP's collectives starts with a roll call. A rank that is elsewhere joins the collective
first, with its rows of the weights or with a gradient of zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchbed.engine.parallel.fsdp.unit import Unit
from torchbed.engine.ranks import Ranks
from torchbed.utils.errors import UsageError

# Newer torch has renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class RollCall:
    """A rank calls out a number for what it needs, and the lowest has its turn.

    Gathers come first, so the order in which gradients are added never depends on them. Reductions
    come from the last unit to the first, as in a backward pass. Reading and waiting come last.
    """

    def __init__(self, units: list[Unit], mesh: Any, ranks: Ranks) -> None:
        self.units, self.mesh, self.ranks = units, mesh, ranks
        self._group, self._size = mesh.get_group(mesh.ndim - 1), mesh.shape[-1]
        self._reading, self._waiting = 2 * len(units), 2 * len(units) + 1
        self._received: dict[Unit, Tensor] = {}  # gradients of units that only others ran
        for index, unit in enumerate(units):
            unit.module.set_custom_all_gather(_AllGather(self, index))
            unit.module.set_custom_reduce_scatter(_ReduceScatter(self, index))
            # Plain sums, which is what a rank that only joins computes too.
            unit.module.set_gradient_divide_factor(1)
            unit.module.set_force_sum_reduction_for_comms(True)

    def meet(self) -> None:
        """Joins the other ranks' collectives until all are here."""
        self._await_turn(self._waiting)

    def agree_to_read(self) -> None:
        """Before a sharded tensor is put together."""
        self._await_turn(self._reading)

    def take_gradients(self) -> dict[Unit, Tensor]:
        received, self._received = self._received, {}
        return received

    def all_gather(self, index: int, output: Tensor, own: Tensor) -> None:
        self.units[index].check_gather(own)
        self._await_turn(index)
        _all_gather(output, own, self._group)

    def reduce_scatter(self, index: int, output: Tensor, gradients: Tensor) -> None:
        self.units[index].check_gradients(output)
        self._await_turn(self._reading - 1 - index)
        self._sum_rows(output, gradients)

    def _await_turn(self, own: int) -> None:
        while (turn := self.ranks.lowest(own)) != own:
            if turn == self._reading:
                raise UsageError(
                    "Under trainer=fsdp, only some ranks read a value of the sharded weights. "
                    "Compute it on every rank, and ask for context.is_main afterwards."
                )
            self._synchronize()
            if turn < len(self.units):
                self._join_gather(self.units[turn])
            else:
                self._join_reduction(self.units[self._reading - 1 - turn])
            self._synchronize()

    def _join_gather(self, unit: Unit) -> None:
        own = unit.flat_weights()
        _all_gather(own.new_empty(self._size * len(own)), own, self._group)

    def _join_reduction(self, unit: Unit) -> None:
        own = unit.flat_zeros()
        self._sum_rows(own, own.new_zeros(self._size * len(own)))
        if self.mesh.ndim > 1:
            dist.all_reduce(own, group=self.mesh.get_group(0))
        self._received[unit] = own + self._received[unit] if unit in self._received else own

    def _sum_rows(self, own: Tensor, gradients: Tensor) -> None:
        if not own.is_cpu:
            _reduce_scatter(own, gradients, group=self._group)
            return
        # gloo's reduce-scatter is a whole all-reduce, which sends twice as much.
        parts = torch.empty_like(gradients)
        dist.all_to_all_single(parts, gradients, group=self._group)
        torch.sum(parts.view(self._size, -1), 0, out=own)

    def _synchronize(self) -> None:
        """Joining happens on whichever of FSDP's streams is current, and seldom."""
        if self.mesh.device_type != "cpu":
            torch.accelerator.synchronize()


class _Collective:
    """What `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    def __init__(self, roll_call: RollCall, index: int) -> None:
        self.roll_call, self.index = roll_call, index

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.roll_call.all_gather(self.index, output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.roll_call.reduce_scatter(self.index, output_tensor, input_tensor)
