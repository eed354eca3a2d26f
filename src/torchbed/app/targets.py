"""Finds what a `_target_` names, and the parameters that it takes."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from torchbed import extras, migrate
from torchbed.utils.errors import UsageError, nearest, warn_once
from torchbed.utils.hints import ForBaseClass
from torchbed.utils.nested import is_below
from torchbed.utils.settings import Settings
from torchbed.utils.text import show

TRAINER = "torchbed.engine.Trainer"


class Signature(NamedTuple):
    parameters: dict[str, Parameter]  # with their hints
    takes_others: bool  # whether it has `**keywords` that may go anywhere
    positional: list[str]  # the parameters that `_args_` fills, in order


def locate(key: str, path: Any) -> Any:
    """Returns the object at a dotted path. An error in the user's module keeps its traceback."""
    parts, found = str(path).split("."), None
    for count, part in enumerate(parts if all(parts) else (), 1):
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = import_module(name := ".".join(parts[:count]))
        except ModuleNotFoundError as error:
            _refuse_moved_or_deleted(key, str(path), str(error.name))
            if is_below(name, [str(error.name)]):
                raise _not_found(key, parts, count - 1, found) from None
            raise
    if not callable(found):
        raise UsageError(f"{key}={show(path)} is no class or function.")
    return found


def defined_as(target: Any) -> str:
    """`torch.nn.functional.torch.load`, say, is defined as `torch.serialization.load`."""
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__qualname__', None)}"


def signature_of(key: str, path: str) -> Signature:
    """A class with `**keywords` has its base's parameters too, and with `*args` their places."""
    target = _owner_of_signature(key, path)
    found: dict[str, Parameter] = {}
    positional, passes_on_args, takes_others = [], True, False
    for depth, parameters in enumerate(_parameter_lists(target)):
        by_kind = {each.kind: each for each in parameters}
        for each in parameters:
            if each.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                continue
            if depth and each.default is Parameter.empty:
                each = each.replace(default=None)  # The subclass may supply it.
            found.setdefault(each.name, each)
            if passes_on_args and each.kind is not Parameter.KEYWORD_ONLY:
                positional.append(each.name)
        if Parameter.VAR_KEYWORD not in by_kind:
            return Signature(found, takes_others, positional)
        passes_on_args &= Parameter.VAR_POSITIONAL in by_kind
        takes_others |= by_kind[Parameter.VAR_KEYWORD].annotation != ForBaseClass
    return Signature(found, True, positional)


def hints_for(path: str, name: str) -> Iterator[Any]:
    """Yields the parameter's type hint in the target, and then in each of its base classes."""
    for parameters in _parameter_lists(_owner_of_signature("_target_", path)):
        yield from (each.annotation for each in parameters if each.name == name)


def _owner_of_signature(key: str, path: str) -> Any:
    """The trainer's parameters are those of `Settings`, which needs no torch."""
    return Settings if path == TRAINER else locate(key, path)


def _parameter_lists(target: Any) -> Iterator[list[Parameter]]:
    """Yields those of a function, or those of each `__init__` of a class and its bases."""
    if not isinstance(target, type):
        yield _parameters.__wrapped__(target)  # An object may have no hash.
        return
    for base in target.__mro__:
        if "__init__" in vars(base):
            yield _parameters(vars(base)["__init__"])[1:]


@cache
def _parameters(function: Any) -> list[Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It is written in C, and may take anything.
        return [Parameter(name, Parameter.VAR_KEYWORD) for name in ("self", "keywords")]
    return [each.replace(annotation=_evaluate(function, each)) for each in parameters]


def _evaluate(function: Any, parameter: Parameter) -> Any:
    """Evaluates one hint by itself: another may name what only type checkers import."""
    if not isinstance(hint := parameter.annotation, str):
        return hint
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        holder = SimpleNamespace(__annotations__={"hint": hint})
        return get_type_hints(holder, scope, include_extras=True)["hint"]
    except Exception as error:
        if "Annotated" in hint:
            warn_once(
                f"{function.__qualname__}: any role of {parameter.name} is ignored: {error!r}"
            )
        return Parameter.empty


def _refuse_moved_or_deleted(key: str, path: str, missing: str) -> None:
    """`missing` is the module that wasn't found: the target's own, or one that it imports."""
    is_own = is_below(path, [missing])
    present = migrate.target(path if is_own else missing)
    extras.refuse_deleted(present)
    if is_own and present != path:
        raise UsageError(f"{key}={path} has moved. Write {present} in its place.")
    if not is_own and present != missing:
        raise UsageError(f"{key}={path} imports {missing}, which has moved. Import {present}.")


def _not_found(key: str, parts: list[str], wrong: int, parent: Any) -> UsageError:
    folders = getattr(parent, "__path__", []) if wrong else sys.path
    names = [module.name for module in pkgutil.iter_modules(folders)]
    near = nearest(parts[wrong], [*names, *(x for x in dir(parent) if not x.startswith("_"))])
    mended = ".".join([*parts[:wrong], near or "", *parts[wrong + 1 :]])
    advice = f"Did you mean {mended}?" if near else f"There is no {parts[wrong]} to import."
    if_moved = f"If you moved it, add `{'.'.join(parts)}: NEW.NAME` to conf/renamed.yaml."
    return UsageError(f"{key}={'.'.join(parts)} can't be found. {advice} {if_moved}")
