"""Sharding, and filling a meta network, put new parameters in the place of the task's own."""

from typing import Any, NamedTuple, NoReturn, Self

from torch import Tensor, nn

from torchbed.utils.errors import UsageError

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # torch lists them nowhere else


class Attachments(NamedTuple):
    """What code may have put on a parameter, such as `_no_weight_decay` or a gradient mask."""

    attributes: dict[str, Any]
    hooks: dict[str, Any]

    @classmethod
    def of(cls, parameter: Tensor) -> Self:
        hooks = {kind: found for kind in _HOOKS if (found := getattr(parameter, kind))}
        return cls(dict(vars(parameter)), hooks)

    def put_on(self, parameter: Tensor) -> None:
        vars(parameter).update(self.attributes)
        for kind, hooks in self.hooks.items():
            setattr(parameter, kind, hooks)


def run_hooks(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Those of `register_hook`, for a gradient that autograd gives to a copy of the parameter."""
    for hook in list((parameter._backward_hooks or {}).values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return gradient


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
