"""`Task.all_gather` on several ranks, and the reports that the ranks exchange for it.

A rank may have no sample of a batch, skip it, or evaluate other batches than the rest. So before
each gather the ranks report where they are, and a rank that is further on joins it with no rows. A
task that never gathers has one such exchange per update, which carries the weights of the losses.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

AFTER_FORWARD = 0.5  # It is added to a batch's position, which is a whole number.


class Report(NamedTuple):
    """What a rank tells the others. After an exchange, each field is a tensor of all ranks'."""

    position: Any = 0
    waits: Any = True  # whether it reads the answers, and would join a gather
    weight: Any = 0  # the weight of its losses in this window so far
    is_sum: Any = False
    has_loss: Any = False


class Gatherer:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.position: float = 0  # Only rows from batches at the same position are joined.
        self.has_gathered = False  # whether the present forward pass has gathered
        self._results: list[Tensor] = []  # this pass's gathered tensors that require gradients

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            raise UsageError("all_gather joins rows, so it needs a dimension: pass value[None].")
        self._wait_for_all(Report(self.position))
        self.has_gathered = True
        return self._gather(tensor)

    def end_forward(self, own: Report, returned_loss: bool) -> Report:
        """Exchanges the reports after a training step. The host waits only if `own` says so."""
        own = own._replace(position=self.position + AFTER_FORWARD)
        return self._wait_for_all(own, returned_loss) if own.waits else self._exchange(own)

    def end_evaluation(self) -> None:
        """Joins the gathers of the ranks that have batches left."""
        self._wait_for_all(Report(math.inf))
        self.reset()

    def reset(self) -> None:
        """Forgets the gathers so far, which no backward pass will reach."""
        self.position, self.has_gathered, self._results = 0, False, []

    def take_zeros(self) -> list[Tensor]:
        """Ends the pass, and returns a zero for each of its gathers.

        Added to the loss, a zero makes this rank take part in that gather's backward pass.
        """
        zeros, self._results = [result[:0].sum().real for result in self._results], []
        self.has_gathered = False
        return zeros

    def _exchange(self, own: Report) -> Report:
        return Report(*self.runtime.all_gather_numbers(*own).T)

    def _wait_for_all(self, own: Report, returned_loss: bool = False) -> Report:
        """Helps the ranks that are at an earlier position, until none is."""
        while True:
            reports = self._exchange(own)
            earliest, latest = float(reports.position.min()), float(reports.position.max())
            has_missed_one = returned_loss and earliest == self.position
            if has_missed_one or (earliest < latest and not reports.waits.all()):
                raise UsageError("Ranks that return a loss must call all_gather equally often.")
            if earliest == own.position:
                return reports
            if earliest % 1 != AFTER_FORWARD:
                self._gather(None)
            elif zeros := self.take_zeros():  # The others begin that batch's backward pass.
                torch.autograd.backward(zeros)

    def _gather(self, own: Tensor | None) -> Tensor:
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
        total = ctx.runtime.all_reduce_sum(gradient.to(ctx.runtime.device))
        return total[ctx.rows].to(ctx.device), None, None
