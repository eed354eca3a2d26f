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
# For `isinstance` at every step: a union would be built each time, and `Mapping` alone is slow.
_MAPPINGS, _WRAPPERS = (dict, Mapping), (Mean, Sum)


class PerDevice(list[Any]):
    """The `outputs` of each device that had a part of the batch, collected as ranks' are."""


@dataclass(slots=True)
class StepResult:
    """One batch's values, detached. Those on a device stay there until `on_host`."""

    values: dict[str, tuple[Any, Any]]  # each with its weight, which is None for a `Sum`
    loss: Any = 0.0
    weight: Any = 0  # the loss's
    outputs: Any = None
    hidden: Any = None
    is_skipped: bool = False
    is_plain: bool = False  # whether it holds nothing but Python's numbers

    def on_host(self) -> "StepResult":
        if self.is_plain:
            return self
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
        loss = loss.get("loss") if isinstance(loss, _MAPPINGS) else loss
        loss = loss.value if isinstance(loss, _WRAPPERS) else loss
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
        loss, size = _value("loss", output), _size_of(micro_batch)
        return StepResult({loss_name: (loss, size)}, loss, size, is_plain=type(loss) is float)
    if output is None:
        return StepResult({}, is_skipped=True)
    if isinstance(output, _WRAPPERS):
        output = {"loss": output}
    if not isinstance(output, _MAPPINGS):
        raise UsageError(f"A step must return a loss or a dict, not {type(output).__name__}.")
    shared = _weight("weight", output["weight"]) if "weight" in output else None
    values, is_plain = {}, True
    for name, value in output.items():
        if name in RESERVED:
            continue
        if isinstance(value, Mean):
            value, weight = _value(name, value.value), _weight(f"{name}'s weight", value.weight)
        elif isinstance(value, Sum):
            value, weight = _value(name, value.value), None
        else:
            value, weight = _value(name, value), _size_of(micro_batch) if shared is None else shared
        values[loss_name if name == "loss" else name] = value, weight
        is_plain = is_plain and type(value) is float and type(weight) is int
    loss, weight = values.get(loss_name, (0.0, 0))
    result = StepResult(values, loss, weight, is_plain=is_plain)
    if "outputs" in output:
        result.outputs, result.is_plain = detached(output["outputs"]), False
    if "hidden" in micro_batch.kwargs:
        result.hidden, result.is_plain = detached(output.get("hidden")), False
    return result


def _size_of(micro_batch: MicroBatch) -> int:
    if micro_batch.is_guessed:
        warn_once(
            "Can't tell for sure how many samples a batch holds, so means may be weighted wrongly. "
            'Have the step say it: return {"loss": loss, "weight": number_of_samples}.'
        )
    return micro_batch.size


def _weight(name: str, value: Any) -> Any:
    weight = value if type(value) is int else _scalar(name, value)
    if isinstance(weight, Tensor):
        return weight.to(torch.float64 if devices.has_float64(weight.device) else torch.float32)
    if weight < 0:
        raise UsageError(f"The step returned {weight} as `{name}`. It can't be negative.")
    return weight


def _value(name: str, value: Any) -> Any:
    """On the CPU it is read at once, which waits for nothing and costs less than keeping it."""
    if type(value) is Tensor and value.is_cpu and value.numel() == 1:
        return value.item()
    return _scalar(name, value)


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        # The value is read later. By then a CUDA graph has reused its outputs' memory, and a
        # view of a parameter has changed.
        return value.detach().clone()
    if not isinstance(value, Tensor | str) and hasattr(value, "__float__"):
        return value
    raise UsageError(
        f"The step returned `{name}`, which is not one number. Return its mean, "
        "or put it under `outputs`."
    )
