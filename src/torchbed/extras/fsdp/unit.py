"""A unit: a module that `fully_shard` was called on. Its weights are gathered together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torchbed.engine.containers import leaves
from torchbed.engine.runtime import all_gather_single
from torchbed.engine.shards import is_sharded
from torchbed.extras.fsdp import refusals
from torchbed.extras.fsdp.order import Event, OrderCheck
from torchbed.extras.fsdp.writes import WriteCheck
from torchbed.extras.large_models.replaced import retire

# Newer torch has renamed it.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_UNUSED = "If a block leaves weights unused on some ranks, set trainer.find_unused_parameters=true"


def can_shard(parameter: Tensor) -> bool:
    """The others stay whole on every rank."""
    return parameter.ndim > 0 and parameter.numel() > 0 and parameter.is_floating_point()


@dataclass
class Step:
    """What the units know of the present step."""

    is_open: bool = False  # whether any step of the task is under way, or its backward pass
    is_training: bool = False  # whether a training step's forward pass is
    finds_unused: bool = False
    zeros: list[tuple[Any, Tensor]] = field(default_factory=list)  # pairs of a module and its zero


class _WithZero(NamedTuple):
    output: Any
    zero: Tensor


class Unit:
    """During its module's pass, FSDP replaces each sharded parameter with a whole copy.

    FSDP gathers the copies again when the backward pass reaches the module's output. A loss may
    come in by another way, as an auxiliary loss does, and would find their memory freed. So in a
    training step the output gets a zero beside it, which the strategy adds to the loss.
    """

    def __init__(
        self,
        name: str,
        module: Any,
        mesh: Any,
        dtype: torch.dtype | None,
        order: OrderCheck,
        step: Step,
        is_root: bool = False,
    ) -> None:
        self.name, self.module, self.order, self.step = name, module, order, step
        self.is_root = is_root
        self.used: set[int] = set()  # the places of the parameters that have had a gradient
        self._unreduced: set[int] = set()  # the places with a gradient since the latest reduction
        self._zero = torch.zeros((), device=mesh.device_type, requires_grad=True)
        self._places, unsharded = _places_of(module)
        names = {each: key.removeprefix("task.") for key, each in module.named_parameters()}
        self._names = [names[each] for each in unsharded]
        for parameter in unsharded:
            parameter.data = parameter.data.contiguous()

        # These two hooks enclose FSDP's, so no other hook sees the zero.
        module.register_forward_hook(torch.compiler.disable(self._add_zero))
        fully_shard(
            module,
            mesh=mesh,
            # The inputs keep their dtypes, as under autocast alone.
            mp_policy=MixedPrecisionPolicy(dtype, dtype and torch.float32, None, False),
            ignored_params={each for each in module.parameters() if not can_shard(each)},
            reshard_after_forward=not is_root,  # The root's backward pass comes next.
        )
        module.register_forward_hook(torch.compiler.disable(self._take_zero))
        module.register_forward_pre_hook(torch.compiler.disable(self._watch_copies))
        module.set_custom_all_gather(_NotedAllGather(self))
        module.set_custom_reduce_scatter(_NotedReduceScatter(self))

        self.parameters = self._present()
        self.writes = WriteCheck(self.parameters, mesh, dtype)
        self._watched: list[Tensor | None] = [None] * len(unsharded)
        self._attributes = [dict(vars(each)) for each in unsharded]
        for parameter in unsharded:
            retire(parameter)

    def restore_attributes(self) -> None:
        """Those that code has put on the parameters, such as a mark for no weight decay."""
        for parameter, attributes in zip(self.parameters, self._attributes, strict=True):
            vars(parameter).update(attributes)

    def note_gather(self) -> None:
        self.order.note(Event(f"gathers {self.name}"))

    def note_reduction(self) -> None:
        """FSDP leaves out what has no gradient, so ranks could add up different weights'."""
        places, self._unreduced = self._unreduced, set()
        text = f"sums the gradients of {self.name}"
        if len(places) < sum(self._were_trained) and not self.step.finds_unused:
            pairs = enumerate(zip(self._names, self._were_trained, strict=True))
            unused = [name for n, (name, is_trained) in pairs if is_trained and n not in places]
            text += f" without {', '.join(unused)}"
        self.order.note(Event(text, "" if self.step.finds_unused else _UNUSED))

    def _present(self) -> list[Tensor]:
        return [getattr(*place) for place in self._places]

    def _watch_copies(self, module: nn.Module, args: Any) -> None:
        copies = self._present()
        self._were_trained = [each.requires_grad for each in copies]
        for place, copy in enumerate(copies):
            if copy is not self._watched[place]:
                vars(copy).update(self._attributes[place])
                if copy.requires_grad:
                    copy.register_post_accumulate_grad_hook(lambda _, n=place: self._note_use(n))
                    self._watched[place] = copy

    def _note_use(self, place: int) -> None:
        self.used.add(place)
        self._unreduced.add(place)

    def _add_zero(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not self.step.is_training:
            return output
        self.writes.note_copies(copies := self._present())
        if [each.requires_grad for each in copies] != self._were_trained:
            raise refusals.freezing(self.name)
        if output is None or not torch.is_grad_enabled():
            return output
        tracked = [x for x in leaves(output) if isinstance(x, Tensor) and x.requires_grad]
        if not self.is_root:
            for each in tracked:
                each.register_hook(self._refuse_inner_backward)
        if not (self.is_root or tracked or any(self._were_trained) or _requires_grad(args)):
            return output  # No backward pass comes here, as in a frozen teacher.
        # Autograd runs later operations first, so it reaches this one before any of the module's.
        return _WithZero(output, self._zero.clone())

    def _take_zero(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, _WithZero):
            return output
        self.step.zeros.append((module, output.zero))
        return output.output

    def _refuse_inner_backward(self, gradient: Tensor) -> None:
        if self.step.is_training:
            raise refusals.inner_backward()


def _requires_grad(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(tree))


def _places_of(module: nn.Module) -> tuple[list[tuple[nn.Module, str]], list[Tensor]]:
    """The parameters that no inner unit has taken, with the module and the attribute of each."""
    places: dict[Tensor, tuple[nn.Module, str]] = {}
    for part in module.modules():
        for attribute, parameter in part.named_parameters(recurse=False):
            if can_shard(parameter) and not is_sharded(parameter):
                places.setdefault(parameter, (part, attribute))
    return list(places.values()), list(places)


class _Noted:
    """What FSDP's `set_custom_...` methods take. These run its usual collective, once noted."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _NotedAllGather(_Noted):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self.unit.note_gather()
        return all_gather_single(output_tensor, input_tensor, **options)


class _NotedReduceScatter(_Noted):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self.unit.note_reduction()
        return _reduce_scatter(output_tensor, input_tensor, **options)
