"""Makes it safe to compute with sharded weights, as a callback or an optimizer may.

In torch, `weight.sum().item()` is silently the sum of this rank's rows, an operation that needs
other ranks' rows waits for them forever, and fused SGD fails. Nothing public changes these, so they
are patched while the trainer runs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor

from torchbed.engine.shards import local

_FUSED_STEPS = ("_fused_sgd_", "_fused_adagrad_", "_fused_adam_", "_fused_adamw_")
_READERS = ("item", "tolist", "__float__", "__int__", "__bool__")
_COLLECTIVES = (
    *("all_reduce", "all_gather_tensor", "reduce_scatter_tensor"),
    *("all_gather_single", "reduce_scatter_single"),  # newer names
)


@contextmanager
def reading_whole(mesh: Any, agree: Callable[[], None]) -> Iterator[None]:
    """`agree` returns once every rank is about to communicate, and raises if some won't."""

    def reader(name: str) -> Callable[[DTensor], Any]:
        return lambda tensor: getattr(tensor.full_tensor().detach(), name)()

    def agreed(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if any(type(x) is tuple and x[0] == mesh for x in (*args, *kwargs.values())):
                agree()
            return collective(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for name in _FUSED_STEPS:
            patches.enter_context(patch.object(torch, name, _on_own_rows(getattr(torch, name))))
        for name in _READERS:
            patches.enter_context(patch.object(DTensor, name, reader(name)))
        for name in filter(vars(collectives).get, _COLLECTIVES):
            patches.enter_context(patch.object(collectives, name, agreed(vars(collectives)[name])))
        yield


def _on_own_rows(step: Callable[..., None]) -> Callable[..., None]:
    """For an elementwise update of lists of tensors."""
    return lambda *lists, **options: step(*([*map(local, each)] for each in lists), **options)
