"""Reads what a task's step returned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.containers import detached, on_host
from torchbed.engine.contracts import StepOutput
from torchbed.engine.feeds import MicroBatch
from torchbed.utils.errors import UsageError

_RESERVED = {"weight", "preds", "target", "outputs", "hidden"}


@dataclass(slots=True)
class StepResult:
    """One batch's values, detached. They stay on the device until `on_host`."""

    values: dict[str, Any]
    weight: Any
    loss: Any = 0.0
    has_own_weight: bool = False  # from the step, rather than the batch's size
    outputs: Any = None
    hidden: Any = None

    def on_host(self) -> "StepResult":
        values = {name: float(value) for name, value in self.values.items()}
        outputs = None if self.outputs is None else on_host(self.outputs)
        return StepResult(values, float(self.weight), float(self.loss), outputs=outputs)


def loss_of(output: StepOutput) -> Tensor:
    """The loss to call `backward` on."""
    loss = output if isinstance(output, Tensor) else output and output.get("loss")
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
        loss = _scalar("loss", output)
        return StepResult({loss_name: loss}, micro_batch.size, loss)
    if not isinstance(output, Mapping):
        raise UsageError(f"A step must return a loss or a dict, not {type(output).__name__}.")
    values = {
        loss_name if name == "loss" else name: _scalar(name, value)
        for name, value in output.items()
        if name not in _RESERVED
    }
    result = StepResult(values, micro_batch.size, values.get(loss_name, 0.0))
    if "weight" in output:
        weight = _scalar("weight", output["weight"])
        if isinstance(weight, Tensor):
            weight = weight.to(torch.float32 if weight.is_mps else torch.float64)
        result.weight, result.has_own_weight = weight, True
    if "outputs" in output:
        result.outputs = detached(output["outputs"])
    if "hidden" in micro_batch.kwargs:
        result.hidden = detached(output.get("hidden"))
    return result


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
