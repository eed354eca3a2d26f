"""`Task.all_gather` on several ranks.

A rank may have no sample of a batch, skip it, or evaluate other batches than the rest. So every
gather starts with a roll call, and a rank that is elsewhere joins it with no rows.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

# Positions past every batch's, for a rank whose step is over.
WAITING = 2.0**60
IN_BACKWARD = math.inf


class Gatherer:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.position: float = 0  # of the batch at hand; only the rows of one batch are joined
        self.was_used = False
        self._results: list[Tensor] = []  # of this pass's gathers that have a backward pass

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            raise UsageError("all_gather joins rows, so it needs a dimension: pass value[None].")
        while self._earliest(self._roll_call(self.position)()) < self.position:
            self._gather(None)
        return self._gather(tensor)

    def wait_for_all(self, *numbers: float) -> list[list[float]]:
        """Joins the other ranks' gathers until all are here, and returns each rank's numbers."""
        while True:
            rows = self._roll_call(WAITING, *numbers)()
            if self._earliest(rows) >= WAITING:
                self.position = 0
                return [row[1:] for row in rows]
            self._gather(None)

    def go_ahead(self, *numbers: float) -> Callable[[], list[list[float]]]:
        """Like `wait_for_all`, where no rank should gather. It returns a function that waits."""
        answers = self._roll_call(IN_BACKWARD, *numbers)
        return lambda: [row[1:] for row in answers()]

    def take_zeros(self) -> list[Tensor]:
        """A zero for each gather since the last call. Added to the loss, it makes this rank take
        part in that gather's backward pass."""
        zeros, self._results = [result[:0].sum().real for result in self._results], []
        return zeros

    def _roll_call(
        self, position: float, first: float = 0, second: float = 0
    ) -> Callable[[], list[list[float]]]:
        return self.runtime.start_gathering(position, first, second)

    def _earliest(self, rows: list[list[float]]) -> float:
        positions = [row[0] for row in rows]
        if min(positions) < WAITING and IN_BACKWARD in positions:
            raise UsageError("Ranks that return a loss must call all_gather equally often.")
        return min(positions)

    def _gather(self, own: Tensor | None) -> Tensor:
        self.was_used = True
        needs_grad = own is not None and own.requires_grad and torch.is_grad_enabled()
        described = None if own is None else (len(own), (own.shape[1:], own.dtype), needs_grad)
        ranks = self.runtime.all_gather_object(described)
        kinds = {each[1] for each in ranks if each}
        if len(kinds) > 1:
            found = " and ".join(sorted(f"{tuple(shape)} {dtype}" for shape, dtype in kinds))
            raise UsageError(f"all_gather needs rows of one shape and dtype, but got {found}.")
        ((shape, dtype),) = kinds
        if own is None:
            own = torch.empty(0, *shape, dtype=dtype, device=self.runtime.device)
        counts = [each[0] if each else 0 for each in ranks]
        if not any(each[2] for each in ranks if each):
            return _AllGather.apply(own.detach(), counts, self.runtime)
        with torch.enable_grad():
            own = own if needs_grad else own.detach().requires_grad_()
            self._results.append(_AllGather.apply(own, counts, self.runtime))
        return self._results[-1]


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, counts: list[int], runtime: Runtime) -> Tensor:
        start = sum(counts[: runtime.rank])
        ctx.rows, ctx.runtime, ctx.device = slice(start, start + len(own)), runtime, own.device
        return runtime.all_gather_rows(own.to(runtime.device), counts).to(own.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = ctx.runtime.all_reduce_rows(gradient.to(ctx.runtime.device))
        return total[ctx.rows].to(ctx.device), None, None
