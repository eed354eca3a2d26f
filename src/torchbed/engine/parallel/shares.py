"""What the ranks tell each other of a batch: who has a loss, and how much it weighs."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torchbed.engine.feeds import MicroBatch
from torchbed.engine.parallel.gather import Gatherer
from torchbed.engine.step_output import StepResult
from torchbed.utils.errors import UsageError


class Share(IntEnum):
    """What a rank has of a batch. The highest of all ranks' says how the weights are added up."""

    NO_SAMPLES = 0  # so it didn't run the step
    SKIPPED = 1
    MEAN = 2
    AS_PLANNED = 3  # a mean over its samples, so it takes the whole batch's for the total
    MEAN_ON_DEVICE = 4  # reading its weight would make the host wait
    SUM = 5


class Shares:
    """A rank whose share is as planned doesn't wait for the others before its backward pass.

    If another's turns out to be smaller, `correction` makes up for that afterwards.
    """

    def __init__(self, gatherer: Gatherer) -> None:
        self.gatherer, self.runtime = gatherer, gatherer.runtime
        self._answers: Callable[[], list[list[float]]] = list
        self._planned = 0  # the weight that the latest batch was taken to have, if it was
        self.start_window()

    def start_window(self) -> None:
        self._total: Any = 0
        self._missing = 0.0  # of that total

    def pool(self, result: StepResult, micro_batch: MicroBatch) -> StepResult:
        """After the forward pass: the batch's weight over all ranks."""
        own = self._share_of(result, micro_batch)
        weight = float(result.weight) if own in (Share.MEAN, Share.AS_PLANNED) else 0
        highest: Share = own
        if own == Share.AS_PLANNED:
            self._answers = self.gatherer.go_ahead(own, weight)
        else:
            answers = self.gatherer.wait_for_all(own, weight)
            self._answers, highest = answers.copy, Share(int(max(answers)[0]))
            if highest > Share.AS_PLANNED and any(x == Share.AS_PLANNED for x, _ in answers):
                raise UsageError("training_step must weigh its loss in one way on all ranks.")
        self._planned = (micro_batch.global_size or 0) if highest == Share.AS_PLANNED else 0
        if highest == Share.SUM:
            return StepResult({}, weight=None)
        total: Any
        if highest == Share.MEAN_ON_DEVICE:
            total = self.runtime.all_reduce_sum(result.weight)
        else:
            total = self._planned or sum(weight for _, weight in self._answers())
        self._total = self._total + total
        return StepResult({}, weight=total, is_skipped=highest <= Share.SKIPPED)

    def confirm(self) -> int | None:
        """After the backward pass. If a rank didn't run the step, this names one that did."""
        answers = self._answers()
        if self._planned:
            self._missing += self._planned - sum(weight for _, weight in answers)
        shares = [share for share, _ in answers]
        return shares.index(max(shares)) if min(shares) == Share.NO_SAMPLES < max(shares) else None

    def correction(self) -> Any:
        """The factor for the window's gradients, or None if they are right."""
        return self._total / (self._total - self._missing) if self._missing else None

    def _share_of(self, result: StepResult, micro_batch: MicroBatch) -> Share:
        if result.is_skipped:
            return Share.SKIPPED if micro_batch.size else Share.NO_SAMPLES
        if result.weight is None:
            return Share.SUM
        is_its_size = type(result.weight) is int and result.weight == micro_batch.size
        if is_its_size and micro_batch.global_size and not self.gatherer.was_used:
            return Share.AS_PLANNED
        return Share.MEAN if getattr(result.weight, "is_cpu", True) else Share.MEAN_ON_DEVICE
