"""Asks the task for its optimizers, checks them, and fits them to its parameters."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from torchbed.engine.contracts import Optimization, Task
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Positive, check_value


def optimizations_of(task: Task) -> list[Optimization]:
    returned = task.configure_optimizers()
    entries: Any = returned if isinstance(returned, Sequence) else [returned]
    found = [each if isinstance(each, Optimization) else Optimization(each) for each in entries]
    # Not by class: some wrappers of an optimizer are no `Optimizer` themselves.
    if not found or not all(hasattr(each.optimizer, "param_groups") for each in found):
        raise UsageError(
            "configure_optimizers must return an optimizer, an Optimization(optimizer, scheduler), "
            "or a list of these."
        )
    for each in found:
        _check_turns(each, [other for other in found if other.objective == each.objective])
        _adapt_fused(each.optimizer)
    task.check_optimizers(found)
    return found


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"]]


def _check_turns(own: Optimization, same_loss: list[Optimization]) -> None:
    check_value("Optimization's every", own.every, Positive)
    if (times := sum(other.optimizer is own.optimizer for other in same_loss)) > 1:
        raise UsageError(
            f"configure_optimizers lists one optimizer {times} times, which would step on one "
            f"gradient {times} times. List it once, and give the other objective every={times}."
        )
    if any(other.every != own.every for other in same_loss):
        raise UsageError("Optimizers of one objective need the same `every`. Name two objectives.")
    if own.every > 1 and own.objective is None:
        raise UsageError(
            f"every={own.every} is for one of several objectives. For a larger batch, set "
            "trainer.accumulate_grad_batches."
        )


def _adapt_fused(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("fused") and any(parameter.is_complex() for parameter in group["params"]):
            group["fused"] = False  # those kernels take real numbers only
        # Fused SGD fails when some buffers start late: after unfreezing or a skipped step.
        is_fused_sgd = isinstance(optimizer, SGD) and group["fused"]
        if is_fused_sgd and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
