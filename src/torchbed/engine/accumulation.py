"""Weighs each batch's loss, so that a window on any number of ranks equals one large batch."""

from typing import Any

from torch import Tensor, nn

from torchbed.engine.feeds import MicroBatch
from torchbed.engine.runtime import Runtime
from torchbed.engine.step_output import StepResult


def weigh_loss(
    loss: Tensor,
    results: list[StepResult],
    window: list[MicroBatch],
    parameters: list[nn.Parameter],
    runtime: Runtime,
) -> Tensor:
    """Scales the loss of the latest of `results` by its share of the window's weight.

    That weight is known only after the window's last forward pass. Earlier batches use an
    estimate, and the last one corrects the gradients that they left in `parameters`.
    """
    weight = results[-1].weight
    if len(window) == 1 == runtime.world_size and type(weight) is int and weight > 0:
        return loss  # the plain case: this batch is all there is
    if len(results) < len(window):
        total = _estimated_weight(results, window)
    else:
        total = _weight_per_rank(results, window, runtime)
        if len(window) > 1:
            _scale_gradients(parameters, _estimated_weight(results, window) / total)
    share = weight / total
    return loss if _is_one(share) else loss * share


def _estimated_weight(results: list[StepResult], window: list[MicroBatch]) -> Any:
    return _at_least(results[0].weight, 1) * len(window)


def _weight_per_rank(results: list[StepResult], window: list[MicroBatch], runtime: Runtime) -> Any:
    """The ranks' gradients are averaged, so each divides by an equal part of the total."""
    total = results[0].weight
    for result in results[1:]:
        total = total + result.weight
    if runtime.world_size > 1:
        global_sizes = [micro_batch.global_size or 0 for micro_batch in window]
        if all(global_sizes) and not results[0].has_own_weight:
            total = sum(global_sizes)  # which saves a collective
        else:
            total = runtime.all_reduce_sum(total)
        total = total / runtime.world_size
    return _at_least(total, 1e-30)


def _scale_gradients(parameters: list[nn.Parameter], factor: Any) -> None:
    if not _is_one(factor):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def _is_one(number: Any) -> bool:
    """False for any tensor: reading it would make the host wait for the device."""
    return not isinstance(number, Tensor) and number == 1


def _at_least(number: Any, floor: float) -> Any:
    return number.clamp(min=floor) if isinstance(number, Tensor) else max(number, floor)
