"""One update: forward, backward, clip, step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.accumulation import weigh_loss
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.parallel import Strategy
from torchbed.engine.step_output import StepResult, loss_of, read_output

Window = list[MicroBatch]  # the batches of one update: `accumulate_grad_batches` of them


class Updates(Protocol):
    """An `Updater`, or one of the wrappers in `objectives.py` and `truncated_bptt.py`."""

    def update(self, window: Window) -> list[StepResult]: ...


@dataclass
class Updater:
    """Trains on one loss, with the optimizers that follow it."""

    objective: str | None  # the loss's name, if the task has several
    optimizers: list[Optimizer]
    strategy: Strategy
    scaler: torch.amp.GradScaler  # does nothing unless the precision is 16-mixed
    on_gradients: Callable[[str | None], None] | None  # the callbacks' hook, if any has it

    def __post_init__(self) -> None:
        self.runtime, self.settings = self.strategy.runtime, self.strategy.runtime.settings
        self.all_parameters = list(self.strategy.task.parameters())
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.parameters = [parameter for group in groups for parameter in group["params"]]

    def update(self, window: Window) -> list[StepResult]:
        results = self.optimize(window)
        self.scaler.update()
        return results

    def optimize(self, window: Window) -> list[StepResult]:
        results = self.forward_backward(window)
        self.clip_gradients()
        self.step()
        self.zero_grad()
        return results

    def forward_backward(self, window: Window) -> list[StepResult]:
        """Leaves the gradient of the mean loss over the whole window, on all ranks."""
        self.strategy.start_update(self.objective)
        results = []
        for number, micro_batch in enumerate(window, 1):
            with self.strategy.sync_gradients(enabled=number == len(window)):
                loss, result = self.forward(micro_batch)
                results.append(result)
                self.backward(weigh_loss(loss, results, window, self.all_parameters, self.runtime))
        return results

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, StepResult]:
        output = self.strategy.training_step(micro_batch, self.objective)
        return loss_of(output), read_output(output, micro_batch, self.objective)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def clip_gradients(self, call_hook: bool = True) -> None:
        max_norm = self.settings.gradient_clip_val
        if max_norm or self.on_gradients:  # both need the gradients at their true size
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        if self.on_gradients and call_hook:
            self.on_gradients(self.objective)
        if max_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, max_norm)

    def step(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)

    def zero_grad(self) -> None:
        for parameter in self.all_parameters:  # Optimizer.zero_grad() costs ten times as much
            parameter.grad = None
