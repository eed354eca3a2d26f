"""Type hints with ranges, and the check of a plain value against a hint."""

import collections.abc
import math
import re
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from torchbed.utils.errors import UsageError, nearest
from torchbed.utils.text import show


@dataclass(frozen=True)
class Range:
    """Bounds of a number, both included: `Annotated[int, Range(1, 8)]`."""

    low: float
    high: float = math.inf


Positive = Annotated[int, Range(1)]
Count = Annotated[int, Range(0)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
# For `**keywords` that all go to the base class, so that a misspelt one is found before the call.
ForBaseClass = Annotated[Any, "for the base class"]

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
_UNIONS = (typing.Union, types.UnionType)
_LISTS = (list, tuple, collections.abc.Sequence)


def check_value(key: str, value: Any, hint: Any) -> None:
    """Raises if `value` clearly doesn't fit. A hint that this doesn't know accepts anything."""
    if _fits(value, hint):
        return
    hint = _without_roles(hint)
    message = f"{key}={show(value)} must be {_describe(hint)}."
    options = get_args(hint) if get_origin(hint) in _UNIONS else [hint]
    choices = [arg for each in options if get_origin(each) is Literal for arg in get_args(each)]
    if isinstance(value, str) and re.fullmatch(r"[-+.\de]+|true|false|null|\[.*\]", value):
        message += " It is text now: remove its quotes."
    near = nearest(value, choices)
    raise UsageError(f"{message} Did you mean {near}?" if near else message)


def is_float(hint: Any) -> bool:
    """Whether 1 means 1.0. Not for `int | float`, which may be a count or a share."""
    leaves = _leaves(hint)
    return float in leaves and int not in leaves


def _leaves(hint: Any) -> list[Any]:
    inner = get_args(hint)[:1] if get_origin(hint) is Annotated else get_args(hint)
    return [leaf for each in inner for leaf in _leaves(each)] if inner else [hint]


def _without_roles(hint: Any) -> Any:
    if get_origin(hint) is not Annotated:
        return hint
    bare, *extras = get_args(hint)
    bounds = [extra for extra in extras if isinstance(extra, Range)]
    return Annotated[bare, *bounds] if bounds else bare


def _fits(value: Any, hint: Any) -> bool:
    origin, args = get_origin(hint), get_args(hint)
    if isinstance(value, dict) and "_target_" in value:
        return True  # an object that is yet to be built
    if origin is Annotated:
        bounds = [extra for extra in args[1:] if isinstance(extra, Range)]
        return _fits(value, args[0]) and all(b.low <= value <= b.high for b in bounds)
    if origin in _UNIONS:
        return any(_fits(value, option) for option in args)
    if origin is Literal:
        return value in args
    if origin is collections.abc.Callable:
        return callable(value)
    if origin is tuple and args and ... not in args:
        return isinstance(value, list | tuple) and len(value) == len(args)
    if origin in _LISTS:
        item = args[0] if args else Any
        return isinstance(value, list | tuple) and all(_fits(inner, item) for inner in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    if hint in (bool, str, type(None)):
        return isinstance(value, hint)
    return not _is_torch_object(hint) or isinstance(value, hint)


def _is_torch_object(hint: Any) -> bool:
    # So that `lr: float | Tensor` doesn't accept a word as "maybe a tensor".
    return isinstance(hint, type) and (hint.__module__, hint.__name__) == ("torch", "Tensor")


def _describe(hint: Any) -> str:
    hint = _without_roles(hint)
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        bounds = args[1]
        upper = "up" if bounds.high == math.inf else f"to {bounds.high}"
        return f"{_describe(args[0])} from {bounds.low} {upper}"
    if origin in _UNIONS:
        return ", or ".join(_describe(each) for each in args if not _is_torch_object(each))
    if origin is collections.abc.Callable:
        return "an object with a _target_"
    if origin is Literal:
        return "one of " + ", ".join(map(str, args))
    if origin is tuple and args and ... not in args:
        return f"a list of {len(args)} entries"
    if origin in _LISTS:
        has_kind = args and args[0] is not Any
        return f"a list like [a,b], each {_describe(args[0])}" if has_kind else "a list like [a,b]"
    return _WORDS.get(hint, getattr(hint, "__name__", str(hint)))
