"""Calls an optimizer's step, without torch's wrapper wherever that has nothing to do.

The wrapper calls hooks, and opens a record for the profiler even if none is running. That record
costs a tenth of a small network's update.
"""

from importlib import import_module
from typing import Any

from torch.autograd import profiler
from torch.optim import Optimizer

# Nothing public tells of hooks. A name that torch no longer has counts as one that is in use.
_OF_TORCH = vars(import_module("torch.optim.optimizer"))
_GLOBAL_HOOKS = [_OF_TORCH.get(f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]
_TORCHS_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"
_SCHEDULERS_WRAPPER = ".patch_track_step_called.<locals>.wrap_step.<locals>.wrapper"


def step_optimizer(optimizer: Optimizer) -> None:
    """The same as `optimizer.step()`."""
    own, step = vars(optimizer), type(optimizer).step
    is_watched = (
        any(_GLOBAL_HOOKS)
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or getattr(profiler, "_is_profiler_enabled", True)
    )
    if is_watched or _defined_as(step) != _TORCHS_WRAPPER or ("step" in own and _is_patched(own)):
        optimizer.step()
    else:
        step.__wrapped__(optimizer)  # type: ignore[attr-defined]


def _is_patched(own: dict[str, Any]) -> bool:
    """A scheduler's patch only notes the first call."""
    return not (own.get("_opt_called") and _defined_as(own["step"]).endswith(_SCHEDULERS_WRAPPER))


def _defined_as(function: Any) -> str:
    """Unlike `__qualname__`, this isn't handed on by `functools.wraps`."""
    code = getattr(function, "__code__", None)
    return code.co_qualname if code else ""
