"""Looking at any `nn.Module`, and running it, without changing it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchbed.engine.shards import local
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


def count_trainable(module: nn.Module) -> int:
    return sum(parameter.requires_grad for parameter in module.parameters())


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those that get sparse gradients."""
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    return {parameter for table in tables if table.sparse for parameter in table.parameters()}


@contextmanager
def restoring_training_mode(module: nn.Module) -> Iterator[None]:
    """A part that the block puts in eval mode goes back, if it has something to train."""
    was_training = {id(part): part.training for part in module.modules()}
    yield
    for _, part in training_in_eval(module):
        if was_training.get(id(part)):
            for inner in part.modules():
                inner.training = was_training.get(id(inner), True)


def training_in_eval(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The outermost parts in eval mode that have weights to train.

    It leaves out single norm layers, which are put in eval mode to keep their statistics.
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
    by_tensor = {id(own[n]): x for n, x in weights.items() if isinstance(own.get(n), Tensor)}
    return {**weights, **{name: by_tensor[id(x)] for name, x in own.items() if id(x) in by_tensor}}


@contextmanager
def restoring_state(module: nn.Module, parameters: bool = True) -> Iterator[None]:
    """Undoes what the block does to modes, buffers, extra state and the saved `parameters`."""
    parts = [(part, part.training, dict(vars(part)), _buffers(part)) for part in module.modules()]
    buffers = [x for *_, own in parts for x in own.values() if not is_lazy(x)]
    copies = [(each, each.detach().clone()) for each in buffers if is_plain(each)]
    extra_states = [
        (part, copy.deepcopy(part.get_extra_state()))
        for part in module.modules()
        if type(part).set_extra_state is not nn.Module.set_extra_state
    ]
    if parameters:  # Their copies are on the host, since the device may have no room for them.
        saved = module.state_dict(keep_vars=True).values()
        weights = {local(x) for x in saved if isinstance(x, nn.Parameter) and not is_lazy(x)}
        copies += [(x, x.detach().to("cpu", copy=True)) for x in weights if is_plain(x)]
    try:
        yield
    finally:
        for part, training, attributes, before in parts:
            part.training, now = training, _buffers(part)
            if replaced := [
                name for name in {**before, **now} if before.get(name) is not now.get(name)
            ]:
                vars(part).update(attributes)  # They may describe a buffer, such as a cache's size.
                for name in replaced:
                    setattr(part, name, before.get(name))
        for tensor, value in copies:
            if tensor.shape != value.shape:
                tensor.resize_as_(value)
            tensor.data.copy_(value)
        for part, state in extra_states:
            part.set_extra_state(state)


def _buffers(part: nn.Module) -> dict[str, Tensor]:
    return dict(part.named_buffers(recurse=False, remove_duplicate=False))


def is_plain(tensor: Tensor) -> bool:
    """Whether it can be written to and sent as it is: not sparse, quantized or expanded."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return all(stride or size < 2 for size, stride in steps)
