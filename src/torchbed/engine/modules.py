"""Looking at any `nn.Module`, and running it, without changing it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchbed.utils.errors import UsageError, suggest, warn_once


def matching(module: nn.Module, pattern: str, names: Sequence[str]) -> set[str]:
    """Those of the names that match the pattern, or lie in a part that does."""
    found = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
    if not found:
        parts = [name for name, _ in module.named_modules() if name]
        raise UsageError(f"No part matches {pattern}. {suggest(pattern, parts)}")
    return found


def outermost_in_eval(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The parts in eval mode that lie in no other such part."""
    if not module.training:
        yield name, module
        return
    for inner, child in module.named_children():
        yield from outermost_in_eval(child, f"{name}.{inner}" if name else inner)


def inside_out(module: nn.Module) -> list[nn.Module]:
    """The module and its parts, each once and after its own parts."""
    inner = (part for child in module.children() for part in inside_out(child))
    return [*dict.fromkeys(inner), module]


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.requires_grad for parameter in module.parameters())


@contextmanager
def modes_restored(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def sampling_undone(module: nn.Module) -> Iterator[None]:
    """A part that the block leaves in eval mode goes back, if it has something to train."""
    modes = {part: part.training for part in module.modules()}
    yield
    for _, part in training_in_eval(module):
        if modes.get(part):
            for inner in part.modules():
                inner.training = modes.get(inner, True)


def training_in_eval(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The outermost parts in eval mode that have weights to train.

    Not single norm layers, which are put in eval mode on purpose, to keep their statistics.
    """
    parts = outermost_in_eval(module)
    return [(n, p) for n, p in parts if count_trainable(p) and not hasattr(p, "running_mean")]


def warn_of_eval_parts(module: nn.Module, meant: Collection[str]) -> None:
    for name, _ in training_in_eval(module):
        if name not in meant:
            warn_once(
                f"{name or 'The task'} trains in eval mode, without dropout, since code left it "
                "so. If it only sampled, call train() afterwards, or sample in on_evaluate."
            )


def with_aliases(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Entries of the state dict, under every name that a shared tensor has there."""
    if not weights:
        return {}
    own = module.state_dict(keep_vars=True)
    by_tensor = {id(own[n]): x for n, x in weights.items() if isinstance(own.get(n), torch.Tensor)}
    return {**weights, **{name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor}}


@contextmanager
def unchanged(module: nn.Module) -> Iterator[None]:
    """For a trial pass: the modes and the buffers are put back afterwards."""
    buffers = [
        (part, name, buffer, buffer.clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
        if not is_lazy(buffer)
    ]
    try:
        with modes_restored(module):
            yield
    finally:
        with torch.no_grad():
            for part, name, buffer, before in buffers:
                setattr(part, name, buffer)  # the pass may have replaced it
                if is_plain(buffer):
                    if buffer.shape != before.shape:
                        buffer.resize_as_(before)
                    buffer.copy_(before)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it can be written to and sent as it is: not sparse, quantized or expanded."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return all(stride or size < 2 for size, stride in steps)
