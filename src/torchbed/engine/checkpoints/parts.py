"""The two parts that every checkpoint has: the task and the progress."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.checkpoints.weights import load_weights
from torchbed.engine.contracts import Context, Stateful, Task
from torchbed.engine.shards import local


class TaskState(Stateful):
    def __init__(self, task: Task) -> None:
        self.task = task
        # What a tensor holds from the start is meant: -inf in a mask, or NaN for "not yet set".
        self._meant = _faults(task)

    def is_finite(self) -> bool:
        return _faults(self.task) <= self._meant

    def state_dict(self) -> dict[str, Any]:
        task = self.task
        return {
            "weights": dict(task.state_dict()),
            "frozen": [name for name, p in task.named_parameters() if not p.requires_grad],
            "frozen_modules": sorted(task.frozen_modules),
            "eval_modules": [name for name, part in task.named_modules() if not part.training],
            "progress": task.trainer_progress.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        task = self.task
        load_weights(task, state["weights"])
        frozen = set(state["frozen"])
        for name, parameter in task.named_parameters():
            parameter.requires_grad_(name not in frozen)
        task.frozen_modules = set(state["frozen_modules"])
        task.train()
        if state["eval_modules"] is not None:
            in_eval = set(state["eval_modules"])
            for name, part in task.named_modules():
                part.training = name not in in_eval
            task.trainer_progress.set(**state["progress"])


class ProgressState(Stateful):
    def __init__(self, context: Context) -> None:
        self.context = context

    def state_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self.context.progress), "metrics": self.context.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.context.metrics.update(state["metrics"])
        for field in dataclasses.fields(self.context.progress):
            if field.name in state:  # a field that was added since keeps its default
                setattr(self.context.progress, field.name, state[field.name])


def _faults(task: Task) -> set[tuple[str, str]]:
    """Each tensor with a NaN, and each parameter with an infinity, in this rank's rows."""
    found = {(name, "nan") for name, x in task.named_buffers() if _numbers(x).isnan().any()}
    for name, parameter in task.named_parameters():
        numbers = _numbers(local(parameter).detach())
        # A finite sum settles it, ten times faster.
        if not numbers.sum().isfinite() and not numbers.isfinite().all():
            found.add((name, "nan" if numbers.isnan().any() else "inf"))
    return found


def _numbers(tensor: Tensor) -> Tensor:
    """In a form that `isnan` takes."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.empty(0)
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.float() if tensor.element_size() == 1 else tensor
