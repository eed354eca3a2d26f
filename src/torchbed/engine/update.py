"""One update: forward, backward, clip, step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.accumulation import Weighting
from torchbed.engine.contracts import Context
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.gradients import make_dense, needing_dense
from torchbed.engine.hooks import Hooks
from torchbed.engine.optim.optimizers import parameters_of
from torchbed.engine.optim.stepping import step_optimizer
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
    every: int = 1  # it has its turn at every so many updates

    def __post_init__(self) -> None:
        self.runtime, self.settings = self.strategy.runtime, self.strategy.settings
        self.task_parameters = list(self.context.task.parameters())
        self.optimized_parameters = parameters_of(self.optimizers)
        self._needs_dense = needing_dense(self.context.task, self.optimizers)
        self._has_listeners = bool(self.hooks.listeners("on_gradients"))
        # torch refuses to unscale float16 weights' gradients, but a fused optimizer trains them.
        is_half = any(p.dtype == torch.float16 for p in self.optimized_parameters)
        reads_gradients = self.settings.gradient_clip_val or self._has_listeners
        self._scales = self.scaler.is_enabled()
        self._unscales = self._scales and (reads_gradients or not is_half)
        self._is_plain = self.runtime.world_size == self.settings.accumulate_grad_batches == 1

    def update(self, window: Window) -> list[StepResult]:
        results, has_loss = self.forward_backward(window)
        if has_loss:  # else every batch was skipped, and not even momentum may move a weight
            self.unscale_gradients()  # undoes the loss scaling of 16-mixed
            self.call_on_gradients()
            self.clip_gradients()
            self.step()
            self.context.skipped = False
        self.zero_grad()
        return results

    def forward_backward(self, window: Window) -> tuple[list[StepResult], bool]:
        """Leaves the gradient of the mean loss over the whole window, the same on all ranks."""
        self.zero_grad()  # a validation or a callback may have called `backward`
        self.strategy.start_update(self.objective, window)
        results = self._backward_plain(window[0]) if self._is_plain else self._accumulate(window)
        if self._needs_dense:
            make_dense(self._needs_dense)
        for result in results:
            if not result.is_skipped:
                return results, True
        return results, self.strategy.others_have_loss()

    def _backward_plain(self, micro_batch: MicroBatch) -> list[StepResult]:
        """One batch in one process, at less cost than `_accumulate`."""
        loss, result = self.forward(micro_batch)
        if type(result.weight) is not int or result.weight == 0:  # It may count for nothing.
            loss = Weighting(self.strategy, self.task_parameters, 1).weigh(loss, result)
        if loss is not None:
            self.backward(loss)
        return [result]

    def _accumulate(self, window: Window) -> list[StepResult]:
        results, weighting = [], Weighting(self.strategy, self.task_parameters, len(window))
        for number, micro_batch in enumerate(window, 1):
            with self.strategy.sync_gradients(enabled=number == len(window)):
                loss, result = self.forward(micro_batch)
                self.backward(self.strategy.complete_loss(weighting.weigh(loss, result)))
            results.append(result)
        return results

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor | None, StepResult]:
        """The loss, unless the batch is skipped, and this rank's values."""
        output = self.strategy.training_step(micro_batch, self.objective)
        loss = None if output is None else loss_of(output)
        return loss, read_output(output, micro_batch, self.objective)

    def backward(self, loss: Tensor) -> None:
        (self.scaler.scale(loss) if self._scales else loss).backward()

    def unscale_gradients(self) -> None:
        if self._unscales:
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)

    def call_on_gradients(self) -> None:
        if self._has_listeners:
            self.context.objective = self.objective
            self.hooks.call("on_gradients")

    def clip_gradients(self) -> None:
        if max_norm := self.settings.gradient_clip_val:
            self.strategy.clip_gradients(self.optimized_parameters, max_norm)

    def step(self) -> None:
        for optimizer in self.optimizers:
            if self._scales:
                self.scaler.step(optimizer)
            else:
                step_optimizer(optimizer)

    def zero_grad(self) -> None:
        for parameter in self.task_parameters:  # Optimizer.zero_grad() costs ten times as much
            parameter.grad = None
