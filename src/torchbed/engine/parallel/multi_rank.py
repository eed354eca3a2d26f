"""What the strategies with one process per device share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.feeds import MicroBatch
from torchbed.engine.parallel.gather import Gatherer, Report
from torchbed.engine.parallel.strategy import Strategy
from torchbed.utils.errors import UsageError


class MultiRank(Strategy):
    """Serves `Task.all_gather`, and pools the weights of the ranks' losses."""

    def setup(self) -> None:
        super().setup()
        self._parameters = list(self.task.parameters())
        self._gatherer = Gatherer(self.runtime)
        self._is_in_backward = False

        def gather(tensor: Tensor) -> Tensor:  # a function, which copying the task doesn't enter
            if self._is_in_backward:
                raise UsageError(
                    "all_gather can't run in a block that activation checkpointing recomputes. "
                    "Have the block return the tensor, and gather it in the step."
                )
            return self._all_gather(tensor)

        is_compiled = self.settings.compile
        self.task.trainer_gather = torch.compiler.disable(gather) if is_compiled else gather

    def start_update(self, objective: str | None, window: list[MicroBatch]) -> None:
        super().start_update(objective, window)
        self._gatherer.reset()
        self._losses: list[bool] = []  # Whether each batch so far had one. Subclasses append.

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        try:
            yield
        finally:
            self._is_in_backward = False

    def pool_weights(self, weight: Any, is_last: bool) -> Any:
        # A gather sends gradients between the ranks, so they then need one divisor.
        if not (is_last or self._gatherer.has_gathered):
            return None
        return self._pool(weight)

    def others_have_loss(self) -> bool:
        return bool(self._reports.has_loss.any())

    def complete_loss(self, loss: Tensor | None) -> Tensor:
        self._gatherer.position += 1
        self._is_in_backward = True
        return sum(self._gatherer.take_zeros(), super().complete_loss(loss))

    def start_evaluation(self) -> None:
        self.runtime.broadcast(self.task.buffers())

    def run_steps(
        self, step: Callable[[Any], Any], batches: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        for micro_batch in batches:
            self._gatherer.position = micro_batch.position
            yield micro_batch, self._call(step, micro_batch.batch)
        self._gatherer.end_evaluation()

    def _pool(self, weight: Any) -> Tensor:
        is_sum, losses = weight is None, self._losses
        # A rank that has missed a batch can't know whether the others gather in it.
        waits = self._gatherer.has_gathered or not all(losses)
        own = Report(
            waits=waits, weight=0 if is_sum else weight, is_sum=is_sum, has_loss=any(losses)
        )
        self._reports = reports = self._gatherer.end_forward(own, returned_loss=losses[-1])
        return reports.weight.sum().where(reports.is_sum.sum() == 0, 1) / self.runtime.world_size

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return self._gatherer.all_gather(tensor)
