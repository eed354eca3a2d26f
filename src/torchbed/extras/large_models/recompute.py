"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchbed.engine import rng
from torchbed.engine.containers import leaves, map_leaves
from torchbed.extras.large_models.blocks import Blocks
from torchbed.utils.errors import UsageError

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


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
        run = partial(kind.forward, self)
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        if torch.compiler.is_compiling() and not list(self.buffers()):
            return checkpoint(partial(run, **kwargs), *args, use_reentrant=False)
        return _checkpoint_exactly(self, run, args, kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.compiler.disable
def _checkpoint_exactly(block: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """torch repeats only its own draws, and would update BatchNorm's statistics twice, or find a
    cache among the arguments filled already."""
    before, arguments, has_run = _State.of(block).copy(), _snapshot((args, kwargs), {}), False

    def run_alike(*_: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return run(*args, **kwargs)
        present = _State.of(block)
        before.copy().restore()
        try:
            positional, named = _snapshot(arguments, {})
            return run(*positional, **named)
        finally:
            present.restore()

    # torch looks at positional tensors only. From them it learns which device's generator and
    # autocast to repeat, and it notices one that was changed in place.
    inputs = [each for each in leaves((args, kwargs)) if isinstance(each, Tensor)]
    on_device = torch.empty(0, device=next(block.parameters()).device)
    return checkpoint(run_alike, on_device, *inputs, use_reentrant=False)


def _snapshot(tree: Any, copies: dict[int, Any]) -> Any:
    """A deep copy that shares the tensors, modules and functions."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, (*_GENERATORS, list)):  # a list that is a leaf holds plain values
            return copy.deepcopy(leaf, copies)
        if isinstance(leaf, Tensor | ModuleType) or callable(leaf) or not hasattr(leaf, "__dict__"):
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = copied = copy.copy(leaf)
            if copied is not leaf:
                vars(copied).update(_snapshot(vars(leaf), copies))
        return copies[id(leaf)]

    return map_leaves(copy_leaf, tree, callable)


class _State(NamedTuple):
    """What a forward pass may read and change, apart from weights and its arguments."""

    randomness: Any
    parts: list[tuple[nn.Module, dict[str, Any], dict[str, Tensor]]]  # attributes and buffers

    @classmethod
    def of(cls, block: nn.Module) -> Self:
        parts = [(x, dict(vars(x)), dict(x.named_buffers(recurse=False))) for x in block.modules()]
        return cls(rng.get_state(), parts)

    def copy(self) -> Self:
        copies: dict[int, Any] = {}  # parts may share a generator

        def own(value: Any) -> Any:
            return copy.deepcopy(value, copies) if isinstance(value, _GENERATORS) else value

        parts = [
            (
                part,
                {n: own(x) for n, x in plain.items()},
                {n: x.clone() for n, x in buffers.items()},
            )
            for part, plain, buffers in self.parts
        ]
        return self._replace(parts=parts)

    def restore(self) -> None:
        rng.set_state(self.randomness)
        for part, attributes, buffers in self.parts:
            vars(part).clear()
            vars(part).update(attributes)
            for name, buffer in buffers.items():
                setattr(part, name, buffer)
