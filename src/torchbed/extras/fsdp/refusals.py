"""What would go wrong under FSDP, often silently. Each is refused before a score or a save."""

import re
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchbed.engine.containers import leaves
from torchbed.engine.modules import sparse_parameters
from torchbed.engine.optim import needs_closure, parameters_of
from torchbed.engine.shards import is_sharded
from torchbed.extras.fsdp.order import RULE
from torchbed.extras.large_models.replaced import HOOK_METHODS, hooks_of
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.nested import join_key
from torchbed.utils.settings import Settings
from torchbed.utils.text import list_some

T = TypeVar("T")

_OTHER_BLOCKS = "or leave that block out of trainer.blocks; with [], a step has all weights whole."
_OF_EVERY_MODULE = set(vars(nn.Module()))
_SHARD_ERRORS = re.compile("DTensor|sharding strategy|Sharding propagation|for tensor subclasses")


def check_settings(settings: Settings) -> None:
    if settings.sync_batchnorm or isinstance(settings.compile, str):
        raise _refusal("do sync_batchnorm, or compile with CUDA graphs", "Turn them off")


def check_precision(first: Settings, now: Settings) -> None:
    if first.precision != now.precision:
        raise UsageError(
            f"The task was sharded for precision={first.precision}, which can't change. Load a "
            "checkpoint into a new task."
        )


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
    for method in HOOK_METHODS:
        _refuse_hooks(named, method)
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
        attributes = {name: x for name, x in vars(part).items() if name not in _OF_EVERY_MODULE}
        for name, value in (*attributes.items(), *part.named_buffers(recurse=False)):
            is_renewed = hasattr(part, f"{name}_orig")  # by spectral norm, at each pass
            if not is_renewed and _holds(value, addresses):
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
        refuse_outside_use()
    return output


def refuse_outside_use() -> NoReturn:
    raise UsageError(
        "Under trainer=fsdp, a step can't use a block's weights outside that block's forward. Log "
        "or change them in a callback's on_step_end. For a penalty, use the optimizer's "
        f"weight_decay, compute it in the block, {_OTHER_BLOCKS}"
    )


def inner_backward() -> UsageError:
    return UsageError(
        "Under trainer=fsdp, training_step can't run a backward pass through a block, as a "
        f"gradient penalty does. Use trainer=ddp, {_OTHER_BLOCKS}"
    )


def freezing(unit: str) -> UsageError:
    return UsageError(
        f"Under trainer=fsdp, a step can't freeze or unfreeze weights in {unit}. Do that "
        "between steps, in a callback's on_step_end."
    )


def check_writes(units: list[str]) -> None:
    if units:
        raise UsageError(
            f"A step has written to weights in {list_some(units)}, which trainer=fsdp would lose. "
            "An embedding's max_norm is such a write. Write between steps, in a callback's "
            "on_step_end, or use trainer=ddp."
        )


class Guard:
    """For what code may do to a sharded parameter at any time, and would have no effect."""

    def __init__(self, task: nn.Module) -> None:
        self._named = {name: each for name, each in task.named_parameters() if is_sharded(each)}
        self._storages = {name: each.untyped_storage() for name, each in self._named.items()}

    def check(self) -> None:
        _refuse_hooks(self._named, "register_hook")
        for name, parameter in self._named.items():
            # Such an assignment replaces the `DTensor`'s empty storage, and leaves its rows.
            if parameter.untyped_storage() is not self._storages[name]:
                raise UsageError(
                    f"Under trainer=fsdp, assigning to {name}.data has no effect. Write in place "
                    "and between steps, as with parameter.data.copy_(...) or lerp_(...)."
                )


@contextmanager
def explaining_errors(is_mixed: bool) -> Iterator[None]:
    try:
        yield
    except SystemFault as error:
        if "trainer.timeout" not in str(error):
            raise
        raise SystemFault(f"{error} {RULE}, and compute alike with sharded weights.") from error
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        if is_mixed and re.search("dtype|scalar type", str(error)):
            error.add_note(
                "Under trainer=fsdp with mixed precision, weights are in 16 bits, also where "
                "autocast is off. To keep a module's in 32, set module.keeps_32_bits = True."
            )
        is_from_shards = _modules(error)[-1].startswith("torch.distributed.tensor")
        if not (is_from_shards or _SHARD_ERRORS.search(str(error))):
            raise
        raise _explain(error) from error


def _refuse_hooks(named: dict[str, Any], method: str) -> None:
    if names := [name for name, each in named.items() if each.ndim and hooks_of(each, method)]:
        raise _refusal(
            f"run the gradient hooks of {list_some(names)}",
            "Change the gradients in a callback's on_gradients",
        )


def _explain(error: Exception) -> UsageError:
    frames = list(traceback.walk_tb(error.__traceback__))
    modules = _modules(error)
    skipped = ("torch.", "torchbed.extras.fsdp.reading")
    outside = [x for x, n in zip(frames, modules, strict=True) if not n.startswith(skipped)]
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
