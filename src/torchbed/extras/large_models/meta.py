"""Gives values to a network that was built on the meta device, one block at a time."""

import logging
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine import rng
from torchbed.extras.large_models.blocks import Blocks
from torchbed.extras.large_models.replaced import retire, successor
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import join_key
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)

_UNSET = 255  # in every byte, which as a float is NaN


class MetaInit:
    """A block's values depend on the seed and its name alone, so any number of ranks agrees."""

    def __init__(self, task: nn.Module, blocks: Blocks, seed: int) -> None:
        self.task, self.blocks, self.seed = task, blocks, seed
        self._names: dict[Tensor, list[str]] = {}  # a tied weight has several
        named = task.named_parameters(remove_duplicate=False)
        for name, tensor in (*named, *task.named_buffers(remove_duplicate=False)):
            if tensor.is_meta:
                self._names.setdefault(tensor, []).append(name)
        self._unset: set[Tensor] = set()
        self._resets = list(_reset_methods(task)) if self._names else []

    def fill(self) -> None:
        self.replace(dict(self.values()))

    def values(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each meta tensor with its value. Meanwhile the task stays on the meta device."""
        left = set(self._names)
        unsaved = self._unsaved_buffers() if left else set()
        for name, part in {**self.blocks, "": self.task}.items():
            if not (own := [each for each in _tensors(part) if each in left]):
                continue
            left -= set(own)
            seed, checked = rng.derive(self.seed, "meta", name), [x for x in own if x in unsaved]
            # A buffer that changes with the seed is random.
            other = self._draw(own, rng.derive(seed, "other")) if checked else {}
            values = self._draw(own, seed)
            if random := [self._names[x][0] for x in checked if not values[x].equal(other[x])]:
                raise UsageError(
                    f"Loading couldn't repeat the random draw of {list_some(random)}, which no "
                    "checkpoint holds. On the meta device, register it with persistent=True."
                )
            while values:
                yield values.popitem()

    def replace(self, values: Mapping[Tensor, Tensor]) -> None:
        self._put(values)
        for meta in values:
            if isinstance(meta, nn.Parameter):
                retire(meta)

    def check_set(self, loaded: Collection[str]) -> None:
        """`loaded` names what a checkpoint supplies."""
        found = [names for each, names in self._names.items() if each in self._unset]
        if unset := [names[0] for names in found if not any(name in loaded for name in names)]:
            raise UsageError(
                f"Nothing gives values to {list_some(unset)}, built on the meta device. Set them "
                "in their module's reset_parameters method."
            )
        if self._names and (plain := list(_meta_attributes(self.task))):
            raise UsageError(
                f"Nothing gives values to {list_some(plain)}, built on the meta device. Make them "
                "buffers, and set them in their module's reset_parameters method."
            )
        if self._names and not loaded:
            log.info(
                "The meta device's weights come from the modules' reset_parameters methods. What "
                "a constructor initialises beyond those has no effect."
            )

    def _unsaved_buffers(self) -> set[Tensor]:
        """One of each kind, since checking one draws its block twice."""
        saved, kinds = self.task.state_dict().keys(), {}
        for tensor, names in self._names.items():
            if saved.isdisjoint(names):
                owner, attribute = self._place(names[0])
                kinds[type(owner), attribute] = tensor
        return set(kinds.values())

    def _draw(self, own: list[Tensor], seed: int) -> dict[Tensor, Tensor]:
        self._put({each: _unset_like(each) for each in own})
        # An outer part's method may reach into any block, but only this one is real.
        with rng.isolated(seed), torch.no_grad():
            for reset, tensors in self._resets:
                if not tensors.isdisjoint(own):
                    reset()
        values = {each: self._take(each) for each in own}
        self._put({each: each for each in own})
        return values

    def _put(self, values: Mapping[Tensor, Tensor]) -> None:
        for meta, value in values.items():
            if isinstance(meta, nn.Parameter) and value is not meta:
                value = successor(meta, value)
            for name in self._names[meta]:
                setattr(*self._place(name), value)

    def _take(self, meta: Tensor) -> Tensor:
        value = self._present(meta).detach()
        is_float = value.is_floating_point() or value.is_complex()
        if value.numel() and (value.isnan().any() if is_float else _bytes(value).eq(_UNSET).all()):
            self._unset.add(meta)
            value.zero_()
        return value

    def _present(self, meta: Tensor) -> Tensor:
        return getattr(*self._place(self._names[meta][0]))

    def _place(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self.task.get_submodule(owner), attribute


def inside_out(module: nn.Module) -> list[nn.Module]:
    """The module and its parts, each once and after its own parts."""
    inner = (part for child in module.children() for part in inside_out(child))
    return [*dict.fromkeys(inner), module]


def _reset_methods(task: nn.Module) -> Iterator[tuple[Any, set[Tensor]]]:
    """The parts' methods, in the order in which their constructors would end."""
    for part in inside_out(task):
        reset = getattr(part, "reset_parameters", None)
        if not reset and isinstance(part, nn.MultiheadAttention | nn.Transformer):
            reset = partial(_reset_attention, part)
        if reset and all(each.is_meta for each in part.parameters()):
            yield reset, set(_tensors(part))


def _reset_attention(part: nn.Module) -> None:
    """These two of torch's modules have no public method. This draws as their constructors do."""
    if isinstance(part, nn.Transformer):
        weights = [each for each in part.parameters() if each.ndim > 1]
    else:
        weights = [x for name, x in part.named_parameters(recurse=False) if "weight" in name]
    for weight in weights:
        nn.init.xavier_uniform_(weight)
    if isinstance(part, nn.MultiheadAttention) and part.in_proj_bias is not None:
        nn.init.zeros_(part.in_proj_bias)
        nn.init.zeros_(part.out_proj.bias)
    for name in ("bias_k", "bias_v"):
        if (bias := getattr(part, name, None)) is not None:
            nn.init.xavier_normal_(bias)


def _meta_attributes(task: nn.Module) -> Iterator[str]:
    for prefix, part in task.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, Tensor) and value.is_meta:
                yield join_key(prefix, name)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _unset_like(meta: Tensor) -> Tensor:
    tensor = torch.empty(meta.shape, dtype=meta.dtype)
    _bytes(tensor).fill_(_UNSET)
    return tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)
