"""Weighs each batch's loss, so that a window on any number of ranks equals one large batch."""

from typing import Any

from torch import Tensor, nn

from torchbed.engine.gradients import scale_gradients
from torchbed.engine.parallel import Strategy
from torchbed.engine.step_output import StepResult


class Weighting:
    """A loss counts by its weight, divided by the window's weight per rank.

    That divisor is known only after the window's last forward pass. Earlier batches use an
    estimate, and the gradients that they have left are rescaled when it changes.
    """

    def __init__(self, strategy: Strategy, parameters: list[nn.Parameter], size: int) -> None:
        self.strategy, self.parameters, self.size = strategy, parameters, size
        self._batches = 0
        self._weight: Any = 0  # This rank's so far. It is None if the loss is a `Sum`.
        self._divisor: Any = None

    def weigh(self, loss: Tensor | None, result: StepResult) -> Tensor | None:
        """Call it after each forward pass, also for a skipped batch."""
        self._batches += 1
        is_sum = result.weight is None or self._weight is None
        self._weight = None if is_sum else self._weight + result.weight
        is_last = self._batches == self.size
        pooled = self.strategy.pool_weights(self._weight, is_last)
        if is_last:
            self._divide_by(_at_least(pooled, 1e-30))
        elif pooled is not None:
            self._divide_by(_at_least(pooled, 1) * self.size / self._batches)
        elif loss is not None and self._divisor is None:
            self._divide_by(1 if is_sum else _at_least(result.weight, 1) * self.size)
        if loss is None:
            return None
        share = (1 if is_sum else result.weight) / self._divisor
        return loss if _is_one(share) else loss * share

    def _divide_by(self, divisor: Any) -> None:
        if self._divisor is not None and not _is_one(factor := self._divisor / divisor):
            scale_gradients(self.parameters, factor)
        self._divisor = divisor


def _is_one(number: Any) -> bool:
    """False for any tensor: reading it would make the host wait for the device."""
    return not isinstance(number, Tensor) and number == 1


def _at_least(number: Any, floor: float) -> Any:
    return number.clamp(min=floor) if isinstance(number, Tensor) else max(number, floor)
