"""A network's blocks: what FSDP gathers, and activation checkpointing recomputes, one at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.nested import is_below, join_key

Blocks = dict[str, nn.Module]

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(task: nn.Module, patterns: Sequence[str] | None) -> Blocks:
    """The outermost parts that match by name or class. Without patterns, the repeated ones."""
    if patterns is not None:
        return _matching(task, patterns)
    return dict(_repeated(task, "", _has_layers)) or dict(_repeated(task, "", _has_matrix))


def _repeated(
    module: nn.Module, prefix: str, counts: Callable[[nn.Module], bool]
) -> Iterator[tuple[str, nn.Module]]:
    """The entries of a list that share their class with another."""
    kinds = Counter(type(child) for child in module.children() if counts(child))
    for name, child in module.named_children():
        if isinstance(child, ParametrizationList):
            continue
        inner = list(_repeated(child, join_key(prefix, name), counts))
        is_repeated = isinstance(module, _LISTS) and kinds[type(child)] > 1 and counts(child)
        is_stage = isinstance(child, _LISTS) and inner  # only a group of blocks
        if is_repeated and _can_be_block(child) and not is_stage:
            yield join_key(prefix, name), child
        else:
            yield from inner


def _matching(task: nn.Module, patterns: Sequence[str]) -> Blocks:
    parts = {name: part for name, part in task.named_modules() if name and _can_be_block(part)}
    labels = {name: (name, type(part).__name__) for name, part in parts.items()}
    names: set[str] = set()
    for pattern in patterns:
        found = {n for n, own in labels.items() if any(fnmatchcase(x, pattern) for x in own)}
        if not found:
            choices = sorted({re.sub(r"\.\d+\b", ".*", x) for own in labels.values() for x in own})
            raise UsageError(
                f"trainer.blocks: {pattern} matches no part that has weights and a forward. Give "
                f"names like net.blocks.*, or classes. {suggest(pattern, choices)}"
            )
        names |= found
    blocks: Blocks = {}
    for name, part in parts.items():  # outer parts come first
        if name in names and not is_below(name, blocks):
            blocks[name] = part
    return blocks


def _can_be_block(module: nn.Module) -> bool:
    if isinstance(module, ScriptModule) or type(module).forward is nn.Module.forward:
        return False
    return any(True for _ in module.parameters())


def _has_layers(module: nn.Module) -> bool:
    layers = (child for name, child in module.named_children() if name != "parametrizations")
    return any(True for layer in layers for _ in layer.parameters())


def _has_matrix(module: nn.Module) -> bool:
    return any(is_lazy(each) or each.ndim > 1 for each in module.parameters())
