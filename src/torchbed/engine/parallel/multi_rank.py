"""What the strategies with one process per device share."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.feeds import MicroBatch
from torchbed.engine.parallel.gather import Gatherer
from torchbed.engine.parallel.shares import Shares
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.step_output import StepResult

log = logging.getLogger(__name__)


class MultiRank(Strategy):
    """Serves `Task.all_gather`, and pools the weights of the ranks' losses."""

    def setup(self) -> None:
        super().setup()
        self._parameters = list(self.task.parameters())
        self._gatherer = Gatherer(self.runtime)
        self._shares = Shares(self._gatherer)
        self._zeros: list[Tensor] = []  # make this rank's backward pass meet the others'

        def gather(tensor: Tensor) -> Tensor:  # a function, which copying the task doesn't enter
            return self._all_gather(tensor)

        is_compiled = self.settings.compile
        self.task.trainer_gather = torch.compiler.disable(gather) if is_compiled else gather
        tables = [x for x in self.task.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)]
        if any(table.max_norm is not None for table in tables):
            log.warning(
                "An embedding's max_norm rescales only the rows that this rank looks up, so the "
                "numbers depend on the ranks. Rescale the whole table in a callback instead."
            )

    def start_update(self, objective: str | None) -> None:
        super().start_update(objective)
        self._shares.start_window()

    def end_forward(
        self, loss: Tensor | None, result: StepResult, micro_batch: MicroBatch
    ) -> tuple[Tensor, StepResult]:
        pooled, self._had_samples = self._shares.pool(result, micro_batch), micro_batch.size > 0
        terms = [*([] if loss is None else [loss]), *self._zeros, *self._gatherer.take_zeros()]
        self._zeros = []
        return sum(terms[1:], terms[0]), pooled

    def start_evaluation(self) -> None:
        self.runtime.broadcast(self.task.buffers())

    def evaluation_step(self, step: Callable[[Any], Any], micro_batch: MicroBatch) -> Any:
        self._gatherer.position = micro_batch.position
        return super().evaluation_step(step, micro_batch)

    def wait_for_gathers(self) -> None:
        self._gatherer.wait_for_all()
        self._gatherer.take_zeros()  # no backward pass follows

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return self._gatherer.all_gather(tensor)
