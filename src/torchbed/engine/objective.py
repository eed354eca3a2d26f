"""The task's training step as one loss sees it: compiled, replicated, the rest held still."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.data_parallel import WeighedDataParallel, WeighedStep
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError


class Step(nn.Module):
    """What DDP wraps, so that the task's `forward` can stay inference."""

    def __init__(self, task: Task, step: Callable[..., StepOutput]) -> None:
        super().__init__()
        self.task, self.step = task, step

    def forward(self, batch: Any, **options: Any) -> StepOutput:
        if batch is None:  # a rank without samples still takes part in the sum of gradients
            trained = [p for p in self.task.parameters() if p.requires_grad]
            return torch.stack([parameter.sum().float() * 0 for parameter in trained]).sum()
        return self.step(batch, **options)


class Objective:
    """One loss, with the optimizers that follow it."""

    def __init__(
        self, name: str | None, optimizers: list[Optimizer], task: Task, runtime: Runtime
    ) -> None:
        self.name, self.optimizers, self.task, self.runtime = name, optimizers, task, runtime
        self.options = {} if name is None else {"objective": name}
        self.parameters = [p for o in optimizers for g in o.param_groups for p in g["params"]]
        self.ddp: DistributedDataParallel | None = None
        self._replicated: list[bool] = []
        step: Callable[..., StepOutput] = task.training_step
        if mode := runtime.settings.compile:
            # Automatic dynamic shapes depend on what was seen so far, which a resume changes.
            dynamic = False if runtime.settings.deterministic else None
            step = torch.compile(
                step, mode=mode if isinstance(mode, str) else None, dynamic=dynamic
            )
        self.step = Step(task, step)
        self.forward = step
        if len(runtime.devices) > 1:
            self.forward = WeighedDataParallel(WeighedStep(task, runtime), runtime.devices)

    @contextmanager
    def turn(self, everything: Sequence[Tensor]) -> Iterator[None]:
        """Only this objective's parameters take gradients."""
        own = set(self.parameters)
        held = [p for p in everything if p.requires_grad and p not in own]
        for parameter in held:
            parameter.requires_grad_(False)
        try:
            trained = [parameter.requires_grad for parameter in everything]
            if self.runtime.world_size > 1 and trained != self._replicated:
                self._replicated = trained
                self._replicate()
            yield
        finally:
            for parameter in held:
                parameter.requires_grad_(True)

    def _replicate(self) -> None:
        self.forward = self.ddp = self.runtime.replicate(self.step)
        # DDP orders its buckets after the first backward pass, and with them the sums. An idle
        # pass makes that order the same in a continued run.
        if not self.ddp.find_unused_parameters:  # with which it keeps its first order
            self.ddp(None).backward()
            self.task.zero_grad()

    def check_reduced(self) -> None:
        """DDP itself complains one update later, and not at all after the last."""
        try:
            if self.ddp:
                self.ddp._check_reducer_finalized()
        except RuntimeError:
            named = self.task.named_parameters()
            unused = [name for name, p in named if p.requires_grad and p.grad is None]
            raise UsageError(
                f"The loss leaves parameters unused ({', '.join(unused[:4]) or 'in one batch'}). "
                "Freeze those, or set trainer.find_unused_parameters=true."
            ) from None
