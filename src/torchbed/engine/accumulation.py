"""Weighs each batch's loss, so that a window on any number of ranks equals one large batch."""

from typing import Any

from torch import Tensor, nn

from torchbed.engine.gradients import scale_gradients
from torchbed.engine.step_output import StepResult


def weigh_loss(
    loss: Tensor,
    weight: Any,
    pooled: list[StepResult],
    window_size: int,
    parameters: list[nn.Parameter],
    world_size: int,
) -> Tensor:
    """Scales a batch's loss by its `weight`'s share of the window's.

    `pooled` has the weight over all ranks of each batch so far. The window's is known only after
    its last forward pass. Earlier batches use an estimate, and the last one corrects the gradients
    that they left in `parameters`.
    """
    weights = [each.weight for each in pooled if not each.is_skipped]
    if not weights:
        return loss  # a zero, which DDP still needs a backward pass for
    if weights[0] is None:  # a `Sum` is added up, but DDP averages the ranks' gradients
        return loss * world_size
    total = estimate = _at_least(weights[0], 1) * window_size
    if len(pooled) == window_size:
        total = _at_least(sum(weights[1:], weights[0]), 1e-30)
        if window_size > 1 and not _is_one(factor := estimate / total):
            scale_gradients(parameters, factor)
    share = weight / (total if world_size == 1 else total / world_size)
    return loss if _is_one(share) else loss * share


def _is_one(number: Any) -> bool:
    """False for any tensor: reading it would make the host wait for the device."""
    return not isinstance(number, Tensor) and number == 1


def _at_least(number: Any, floor: float) -> Any:
    return number.clamp(min=floor) if isinstance(number, Tensor) else max(number, floor)
