"""What would go wrong under FSDP, often silently. Each is refused before any weight is updated."""

import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchbed.engine.blocks import Blocks
from torchbed.engine.containers import leaves
from torchbed.engine.gradients import sparse_parameters
from torchbed.engine.optim.optimizers import needs_closure, parameters_of
from torchbed.engine.shards import is_sharded
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import join_key
from torchbed.utils.text import list_some

T = TypeVar("T")

_OTHER_BLOCKS = "or leave that block out of trainer.blocks; with [], a step has all weights whole."
_SHARD_ERRORS = re.compile("DTensor|sharding strategy|Sharding propagation|for tensor subclasses")


def check_task(task: nn.Module) -> None:
    sparse, named = sparse_parameters(task), dict(task.named_parameters())
    kinds: list[tuple[str, str, Any]] = [
        ("lazy", "Give them their sizes, or call the network once in setup", is_lazy),
        ("sparse", "Make them dense", lambda x: x in sparse or x.layout != torch.strided),
        ("complex", "Store them with view_as_real", lambda x: x.is_complex()),
    ]
    for kind, fix, is_of_kind in kinds:
        if names := [name for name, each in named.items() if is_of_kind(each)]:
            raise _refusal(f"shard {kind} weights ({list_some(names)})", fix)
    if len(dtypes := {str(x.dtype) for x in named.values() if x.requires_grad and x.ndim}) > 1:
        raise _refusal(f"train weights in {' and '.join(sorted(dtypes))}", "Give them one dtype")
    if not any(each.ndim for each in named.values()):
        raise _refusal("shard a task that has only scalars", "Use one device")
    if len(addresses := {*map(_address, named.values())}) < len(named):
        raise _refusal("shard two weights that share their memory", "Tie them: a.weight = b.weight")
    for prefix, part in task.named_modules():
        if isinstance(part, torch.jit.ScriptModule) and any(True for _ in part.parameters()):
            raise _refusal(f"shard the scripted {prefix}", "Leave it a plain module")
        if isinstance(part, nn.RNNBase):  # it renews its list by itself
            continue
        for name, value in {**vars(part), **part._buffers}.items():
            is_renewed = f"{name}_orig" in part._parameters  # by spectral norm, at each pass
            if (
                name not in ("_parameters", "_buffers")
                and not is_renewed
                and _holds(value, addresses)
            ):
                raise _refusal(
                    f"replace the parameters that {join_key(prefix, name)} refers to",
                    "Keep their modules or their names there, and look them up when needed",
                )


def check_optimizers(task: nn.Module, optimizers: list[Optimizer]) -> None:
    own = set(task.parameters())
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if needs_closure(optimizer):
            raise _refusal(f"use {name}, which needs all weights at once", "Choose another")
        if not own.issuperset(parameters_of([optimizer])):
            raise _refusal(
                f"use this {name}, which holds tensors that aren't the sharded task's parameters",
                "Build it in configure_optimizers, from self.parameters()",
            )


def checked_output(output: T) -> T:
    if any(map(is_sharded, leaves(output))):
        raise UsageError(
            "Under trainer=fsdp, a step computes with a block's weights outside that block's "
            f"forward. Move that into the block, use the optimizer's weight_decay, {_OTHER_BLOCKS}"
        )
    return output


class Guard:
    """For what shows only when the task's code runs."""

    def __init__(self, task: nn.Module, blocks: Blocks) -> None:
        self.blocks = blocks
        named = task.named_parameters()
        self._storages = [(n, x, x.untyped_storage()) for n, x in named if is_sharded(x)]
        self._is_in_step = False

    def around(self, step: Callable[..., T]) -> Callable[..., T]:
        def guarded(*args: Any, **kwargs: Any) -> T:
            self._is_in_step = True
            try:
                return checked_output(step(*args, **kwargs))
            finally:
                self._is_in_step = False

        return guarded

    def check_assignments(self) -> None:
        """Such an assignment replaces the `DTensor`'s empty storage, and leaves its rows."""
        for name, parameter, storage in self._storages:
            if parameter.untyped_storage() is not storage:
                raise UsageError(
                    f"Under trainer=fsdp, assigning to {name}.data has no effect. Write in place, "
                    "as with parameter.data.copy_(...) or lerp_(...)."
                )

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for block in self.blocks.values():
                hook = torch.compiler.disable(self._watch_backward)
                stack.enter_context(block.register_forward_hook(hook))
            try:
                yield
            except (RuntimeError, NotImplementedError, AssertionError) as error:
                is_from_shards = _modules(error)[-1].startswith("torch.distributed.tensor")
                if not (is_from_shards or _SHARD_ERRORS.search(str(error))):
                    raise
                raise _explain(error) from error

    def _watch_backward(self, block: nn.Module, args: Any, output: Any) -> None:
        if self._is_in_step:
            for each in leaves(output):
                if isinstance(each, Tensor) and each.requires_grad:
                    each.register_hook(self._refuse_inner_backward)

    def _refuse_inner_backward(self, gradient: Tensor) -> None:
        if self._is_in_step:
            raise UsageError(
                "Under trainer=fsdp, training_step can't run a backward pass through a block, as a "
                f"gradient penalty does. Use trainer=ddp, {_OTHER_BLOCKS}"
            )


def _explain(error: Exception) -> UsageError:
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = _modules(error)
    outside = [x for x, n in zip(frames, modules, strict=True) if not n.startswith("torch.")]
    frame, line = outside[-1]
    reason = textwrap.shorten(str(error), 110, placeholder=" ...") or type(error).__name__
    if "torch.optim.optimizer" in modules:
        return _refusal(f"use this optimizer on sharded weights ({reason})", "Choose another")
    return UsageError(
        f"Under trainer=fsdp, {frame.f_code.co_filename}, line {line}, computes with sharded "
        f"weights ({reason}). They are whole only in their block's forward. In a callback, use "
        f"torchbed.engine.shards.whole on all ranks. In a step, call the block, {_OTHER_BLOCKS}"
    )


def _modules(error: Exception) -> list[str]:
    return [x.f_globals.get("__name__", "") for x, _ in traceback.walk_tb(error.__traceback__)]


def _holds(value: Any, addresses: set[int]) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return any(_holds(item, addresses) for item in value)
    return isinstance(value, Tensor) and _address(value) in addresses


def _address(tensor: Tensor) -> int:
    """A parameter has the same as its `detach()` and its transpose."""
    return (tensor.layout == torch.strided and tensor.data_ptr()) or id(tensor)


def _refusal(what: str, fix: str) -> UsageError:
    return UsageError(f"trainer=fsdp can't {what}. {fix}, or use trainer=ddp.")
