"""What optimizers and loss scaling need when each rank holds other rows of the gradients."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from torchbed.engine import strategy
from torchbed.engine.optim import parameters_of
from torchbed.engine.runtime import Runtime
from torchbed.engine.shards import is_sharded, local, whole


def total_norm(tensors: Iterable[Any], order: float = 2.0) -> Tensor:
    """torch's own can't mix sharded and whole tensors, nor take a rank that has no rows."""
    tensors = list(tensors)
    plain = [each for each in tensors if not is_sharded(each)]
    if sharded := [each for each in tensors if is_sharded(each)]:
        first = sharded[0]
        own = strategy.total_norm(map(local, sharded), order).to(local(first))
        plain.append(whole(DTensor.from_local(own[None], first.device_mesh, first.placements)))
    return strategy.total_norm(plain, order)


def may_read_norms(optimizer: Optimizer) -> bool:
    """LARS and Adafactor do. The usual three don't, and watching their steps would take time."""
    return type(optimizer) not in (Adam, AdamW, SGD)


def lacks_fused_kernel(optimizer: Optimizer) -> bool:
    """For sharded weights, torch has only Adam's."""
    return isinstance(optimizer, SGD | Adagrad)


@contextmanager
def unfused(optimizer: Optimizer) -> Iterator[None]:
    """Only for a step, so that a checkpoint keeps the user's setting."""
    groups = [group for group in optimizer.param_groups if group.get("fused")]
    for group in groups:
        group["fused"] = False
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = True


@contextmanager
def enclosing_steps(
    optimizer: Optimizer, make: Callable[[], AbstractContextManager[Any]]
) -> Iterator[None]:
    """Meanwhile, each step of the optimizer runs in the context that `make` returns."""
    step = ExitStack()

    def enter(*_: Any) -> None:
        step.enter_context(make())

    with (
        step,  # A step that raises doesn't reach the second hook.
        optimizer.register_step_pre_hook(enter),
        optimizer.register_step_post_hook(lambda *_: step.close()),
    ):
        yield


class ShardedScaler(torch.amp.GradScaler):
    """For 16-mixed, where an overflow in one rank's rows must stop every rank's update."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.device.type, enabled=runtime.settings.precision == "16-mixed")
        self._largest: dict[Optimizer, Tensor] = {}  # each one's largest gradient on any rank

    def unscale_(self, optimizer: Optimizer) -> None:
        """torch's kernel can't mix sharded and whole tensors, so it gets plain stand-ins."""
        found = [each.grad for each in parameters_of([optimizer]) if each.grad is not None]
        self._largest[optimizer] = largest = total_norm(found, float("inf"))
        stand_ins = []
        for gradient in [*map(local, found), largest]:
            stand_ins.append(gradient.detach())
            stand_ins[-1].grad = gradient
        groups, optimizer.param_groups = optimizer.param_groups, [{"params": stand_ins}]
        try:
            super().unscale_(optimizer)
        finally:
            optimizer.param_groups = groups

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not (lacks_fused_kernel(optimizer) and optimizer in self._largest):
            return super().step(optimizer, *args, **kwargs)
        # torch would leave the skipping to the fused kernel.
        return optimizer.step(*args, **kwargs) if self._largest[optimizer].isfinite() else None
