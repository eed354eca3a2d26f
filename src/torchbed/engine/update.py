"""One update: forward, backward, clip, step."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.accumulation import weigh_loss
from torchbed.engine.contracts import Context
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.gradients import clip_by_norm, make_dense, needing_dense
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
        self.strategy.start_update(self.objective)
        if self._is_plain:  # one batch, in one process
            loss, result, _ = self.forward(window[0])
            if type(result.weight) is not int or result.weight == 0:  # it may count for nothing
                loss = weigh_loss(loss, result.weight, [result], 1, self.task_parameters, 1)
            self.backward(loss)
            results, has_loss = [result], not result.is_skipped
        else:
            results, has_loss = self._accumulate(window)
        if self._needs_dense:
            make_dense(self._needs_dense)
        return results, has_loss

    def _accumulate(self, window: Window) -> tuple[list[StepResult], bool]:
        results, pooled, has_loss = [], [], False
        size, parameters, ranks = len(window), self.task_parameters, self.runtime.world_size
        for number, micro_batch in enumerate(window, 1):
            with self.strategy.sync_gradients(enabled=number == size):
                loss, result, of_all_ranks = self.forward(micro_batch)
                results.append(result)
                pooled.append(of_all_ranks)
                has_loss = has_loss or not of_all_ranks.is_skipped
                self.backward(weigh_loss(loss, result.weight, pooled, size, parameters, ranks))
        return results, has_loss

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, StepResult, StepResult]:
        """The loss, this rank's result, and the batch's weight over all ranks."""
        output = self.strategy.training_step(micro_batch, self.objective)
        loss = None if output is None else loss_of(output)
        result = read_output(output, micro_batch, self.objective)
        loss, of_all_ranks = self.strategy.end_forward(loss, result, micro_batch)
        return loss, result, of_all_ranks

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
            clip_by_norm(self.optimized_parameters, max_norm)

    def step(self) -> None:
        for optimizer in self.optimizers:
            if self._scales:
                self.scaler.step(optimizer)
            else:
                step_optimizer(optimizer)

    def zero_grad(self) -> None:
        for parameter in self.task_parameters:  # Optimizer.zero_grad() costs ten times as much
            parameter.grad = None
