"""Reads what a task's step returned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import devices
from torchbed.engine.containers import detached, on_host
from torchbed.engine.contracts import Mean, StepOutput, Sum
from torchbed.engine.feeds import MicroBatch
from torchbed.utils.errors import UsageError, warn_once

RESERVED = {"weight", "preds", "target", "outputs", "hidden"}


class PerDevice(list[Any]):
    """The `outputs` of each device that had a part of the batch, collected as ranks' are."""


@dataclass(slots=True)
class StepResult:
    """One batch's values, detached. They stay on the device until `on_host`."""

    values: dict[str, tuple[Any, Any]]  # each with its weight, which is None for a `Sum`
    loss: Any = 0.0
    weight: Any = 0  # the loss's
    outputs: Any = None
    hidden: Any = None
    is_skipped: bool = False

    def on_host(self) -> "StepResult":
        loss, values = float(self.loss), {}
        for name, (value, weight) in self.values.items():
            number = loss if value is self.loss else float(value)
            values[name] = number, weight if weight is None else float(weight)
        weight = None if self.weight is None else float(self.weight)
        outputs = None if self.outputs is None else on_host(self.outputs)
        return StepResult(values, loss, weight, outputs, None, self.is_skipped)


def loss_of(output: StepOutput) -> Tensor:
    """The loss to call `backward` on."""
    loss: Any = output
    if not isinstance(loss, Tensor):
        loss = loss.get("loss") if isinstance(loss, Mapping) else loss
        loss = loss.value if isinstance(loss, Mean | Sum) else loss
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise UsageError(
            "training_step must return a loss with a gradient, or a dict with one as `loss`. "
            "Is it detached, or is every parameter frozen?"
        )
    return loss


def read_output(
    output: StepOutput, micro_batch: MicroBatch, objective: str | None = None
) -> StepResult:
    loss_name = "loss" if objective is None else f"{objective}_loss"
    if isinstance(output, Tensor):
        loss, size = _scalar("loss", output), _size_of(micro_batch)
        return StepResult({loss_name: (loss, size)}, loss, size)
    if output is None:
        return StepResult({}, is_skipped=True)
    if isinstance(output, Mean | Sum):
        output = {"loss": output}
    if not isinstance(output, Mapping):
        raise UsageError(f"A step must return a loss or a dict, not {type(output).__name__}.")
    weight = _weight("weight", output["weight"]) if "weight" in output else None
    values = {}
    for name, value in output.items():
        if name in RESERVED:
            continue
        if isinstance(value, Mean):
            entry = _scalar(name, value.value), _weight(f"{name}'s weight", value.weight)
        elif isinstance(value, Sum):
            entry = _scalar(name, value.value), None
        else:
            entry = _scalar(name, value), _size_of(micro_batch) if weight is None else weight
        values[loss_name if name == "loss" else name] = entry
    result = StepResult(values, *values.get(loss_name, ()))
    if "outputs" in output:
        result.outputs = detached(output["outputs"])
    if "hidden" in micro_batch.kwargs:
        result.hidden = detached(output.get("hidden"))
    return result


def _size_of(micro_batch: MicroBatch) -> int:
    if micro_batch.is_guessed:
        warn_once(
            "Can't tell for sure how many samples a batch holds, so means may be weighted wrongly. "
            'Have the step say it: return {"loss": loss, "weight": number_of_samples}.'
        )
    return micro_batch.size


def _weight(name: str, value: Any) -> Any:
    weight = _scalar(name, value)
    if isinstance(weight, Tensor):
        return weight.to(torch.float64 if devices.has_float64(weight.device) else torch.float32)
    if weight < 0:
        raise UsageError(f"The step returned {weight} as `{name}`. It can't be negative.")
    return weight


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        # The value is read later. By then a CUDA graph has reused its outputs' memory, and a
        # view of a parameter has changed. No public attribute tells a view.
        keeps_value = value.is_cpu and value.grad_fn is not None and value._base is None
        return value.detach() if keeps_value else value.detach().clone()
    if not isinstance(value, Tensor | str) and hasattr(value, "__float__"):
        return value
    raise UsageError(
        f"The step returned `{name}`, which is not one number. Return its mean, "
        "or put it under `outputs`."
    )
