"""For code that puts new parameters in the place of the task's own, as filling a meta one does."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn

from torchbed.utils.errors import UsageError

HOOK_METHODS = ("register_hook", "register_post_accumulate_grad_hook")


def hooks_of(parameter: Tensor, method: str) -> list[Callable[..., Any]]:
    """Those that this method has registered. Only a hook's handle leads to the others."""
    if not parameter.requires_grad:
        return []
    handle = getattr(parameter, method)(lambda _: None)
    handle.remove()
    return list(handle.hooks_dict_ref().values())


def successor(parameter: Tensor, value: Tensor) -> nn.Parameter:
    """A parameter with this value, and with the other's attributes and hooks."""
    new = nn.Parameter(value, parameter.requires_grad)
    vars(new).update(vars(parameter))
    for method in HOOK_METHODS:
        for hook in hooks_of(parameter, method):
            getattr(new, method)(hook)
    return new


def retire(parameter: Tensor) -> None:
    """Code that still holds it would compute with weights that nothing trains."""
    parameter.data = parameter.new_empty(0)
    parameter.__class__ = _Retired


class _Retired(nn.Parameter):
    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "Your code kept a parameter that the trainer has since replaced, to shard it or to "
            "take it off the meta device. Look it up on its module when you need it, and build "
            "optimizers in configure_optimizers."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a replaced parameter>"
