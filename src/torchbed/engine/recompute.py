"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchbed.engine import rng
from torchbed.engine.blocks import Blocks
from torchbed.utils.errors import UsageError


@contextmanager
def recomputing(blocks: Blocks) -> Iterator[None]:
    """By a subclass. A wrapper would rename the weights, and a patched `forward` would make
    copies of a block call the original."""
    if not blocks:
        raise UsageError(
            "trainer.activation_checkpointing finds no repeated blocks in this model. Name the "
            "parts to recompute: trainer.blocks=[net.encoder,net.decoder]"
        )
    kinds: dict[nn.Module, Any] = {block: type(block) for block in blocks.values()}
    for block, kind in kinds.items():
        block.__class__ = _recomputed(kind)
    try:
        yield
    finally:
        for block, kind in kinds.items():
            if type(block) is _recomputed(kind):  # a lazy module changes its own
                block.__class__ = kind


@cache
def _recomputed(kind: Any) -> Any:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = partial(kind.forward, self, **kwargs)
        if not torch.is_grad_enabled():
            return run(*args)
        if torch.compiler.is_compiling() and not list(self.buffers()):
            return checkpoint(run, *args, use_reentrant=False)
        return _checkpoint_exactly(self, run, args)

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.compiler.disable
def _checkpoint_exactly(block: nn.Module, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """torch repeats only its own draws, and would update BatchNorm's statistics twice."""
    before, has_run = _State(block, copy=True), False

    def run_alike(*inputs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return run(*inputs)
        present = _State(block, copy=False)
        before.restore(copy=True)
        try:
            return run(*inputs)
        finally:
            present.restore(copy=False)

    return checkpoint(run_alike, *args, use_reentrant=False)


class _State:
    """What a forward pass may read and change, apart from weights."""

    def __init__(self, block: nn.Module, copy: bool) -> None:
        self.randomness = rng.get_state()
        self.modes = [(part, part.training) for part in block.modules()]
        self.buffers: list[tuple[nn.Module, str, Tensor]] = [
            (part, name, buffer.clone() if copy else buffer)
            for part in block.modules()
            for name, buffer in part.named_buffers(recurse=False)
        ]

    def restore(self, copy: bool) -> None:
        rng.set_state(self.randomness)
        for part, training in self.modes:
            part.training = training
        for part, name, buffer in self.buffers:
            setattr(part, name, buffer.clone() if copy else buffer)
