"""The update for an optimizer that evaluates the loss several times per step, such as LBFGS."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import rng
from torchbed.engine.step_output import StepResult
from torchbed.engine.update import Updater, Window
from torchbed.utils.errors import UsageError


class _NothingLeft(Exception):
    """Leaves the optimizer's step, which has no other way out."""


class ClosureUpdater(Updater):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scaler.is_enabled() or len(self.optimizers) > 1:
            raise UsageError(
                f"{type(self.optimizers[0]).__name__} with a closure works with neither "
                "trainer.precision=16-mixed nor a second optimizer on its loss."
            )
        for parameter in self.optimized_parameters:  # LBFGS can't flatten channels-last weights
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def update(self, window: Window) -> list[StepResult]:
        """The optimizer branches on the loss, so all ranks and all calls must see one function."""
        randomness = rng.get_state(self.runtime.device)
        calls: list[list[StepResult]] = []

        def closure() -> Tensor:
            rng.set_state(randomness, self.runtime.device)
            results, has_loss = self.forward_backward(window)
            calls.append(results)
            if not has_loss:
                raise _NothingLeft
            if len(calls) == 1:
                self.call_on_gradients()
            self.clip_gradients()
            return self._mean_loss(calls[-1])

        try:
            self.step(closure)
            self.context.skipped = False
        except _NothingLeft:
            if len(calls) > 1:
                raise UsageError(
                    f"training_step skipped a batch that {type(self.optimizers[0]).__name__} was "
                    "evaluating again. Skip by what the batch holds, not by the loss."
                ) from None
        self.zero_grad()
        return calls[0] if calls else []

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        self.optimizers[0].step(closure)

    def _mean_loss(self, results: list[StepResult]) -> Tensor:
        hosted = [result.on_host() for result in results]
        own = [(result.loss, result.weight) for result in hosted if result.weight != 0]
        pairs = [pair for of_rank in self.runtime.all_gather_object(own) for pair in of_rank]
        total = sum(weight or 0 for _, weight in pairs)
        mean = sum(loss if weight is None else loss * (weight / total) for loss, weight in pairs)
        return torch.tensor(mean, dtype=torch.float64)
