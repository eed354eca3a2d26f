"""One update: forward, backward, clip, step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.accumulation import weigh_loss
from torchbed.engine.contracts import Context
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.parallel import Strategy
from torchbed.engine.step_output import StepResult, loss_of, read_output

Window = list[MicroBatch]  # the batches of one update: `accumulate_grad_batches` of them


class UpdaterLike(Protocol):
    """An `Updater`, or a wrapper that calls it, from `objectives.py` or `truncated_bptt.py`."""

    def update(self, window: Window) -> list[StepResult]: ...


@dataclass
class Updater:
    """Trains on one loss, with the optimizers that minimise it."""

    objective: str | None  # the loss's name, if the task has several
    optimizers: list[Optimizer]
    strategy: Strategy
    scaler: torch.amp.GradScaler  # does nothing unless the precision is 16-mixed
    hooks: Hooks
    context: Context

    def __post_init__(self) -> None:
        self.runtime, self.settings = self.strategy.runtime, self.strategy.settings
        self.task_parameters = list(self.context.task.parameters())
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.optimized_parameters = [p for group in groups for p in group["params"]]
        # torch refuses to unscale float16 weights' gradients, but a fused optimizer trains them.
        is_half = any(p.dtype == torch.float16 for p in self.optimized_parameters)
        reads_gradients = self.settings.gradient_clip_val or self.hooks.has("on_gradients")
        self._unscales = self.scaler.is_enabled() and (reads_gradients or not is_half)

    def update(self, window: Window) -> list[StepResult]:
        results = self.forward_backward(window)
        self.unscale_gradients()  # undoes the loss scaling of 16-mixed
        self.call_on_gradients()
        self.clip_gradients()
        self.step()
        self.zero_grad()
        return results

    def forward_backward(self, window: Window) -> list[StepResult]:
        """Leaves the gradient of the mean loss over the whole window, the same on all ranks."""
        self.strategy.start_update(self.objective)
        results = []
        for number, micro_batch in enumerate(window, 1):
            with self.strategy.sync_gradients(enabled=number == len(window)):
                loss, result = self.forward(micro_batch)
                results.append(result)
                self.backward(weigh_loss(loss, results, window, self.task_parameters, self.runtime))
        return results

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, StepResult]:
        output = self.strategy.training_step(micro_batch, self.objective)
        return loss_of(output), read_output(output, micro_batch, self.objective)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def unscale_gradients(self) -> None:
        if self._unscales:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)

    def call_on_gradients(self) -> None:
        self.context.objective = self.objective
        self.hooks.call("on_gradients")

    def clip_gradients(self) -> None:
        if max_norm := self.settings.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.optimized_parameters, max_norm)

    def step(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)

    def zero_grad(self) -> None:
        for parameter in self.task_parameters:  # Optimizer.zero_grad() costs ten times as much
            parameter.grad = None
