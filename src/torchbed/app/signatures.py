"""Finds what a `_target_` names, and the parameters that it takes."""

import importlib
import inspect
import pkgutil
import sys
from inspect import Parameter
from typing import Any, get_type_hints

from torchbed.utils.errors import UsageError, nearest
from torchbed.utils.text import show

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Its parameters, with those that `**kwargs` hands to a base class, and whether any goes."""
    is_class = isinstance(target, type)
    owners = [base for base in target.__mro__ if "__init__" in vars(base)] if is_class else [target]
    found: dict[str, Parameter] = {}
    for depth, owner in enumerate(owners):
        function = vars(owner)["__init__"] if is_class else owner
        try:
            parameters = list(inspect.signature(function).parameters.values())[is_class:]
        except (TypeError, ValueError):
            break
        hints = _hints(function)
        for parameter in parameters:
            if parameter.kind not in _VARIADIC:
                # A subclass may well supply what its base requires.
                default = (
                    None if depth and parameter.default is Parameter.empty else parameter.default
                )
                hint = hints.get(parameter.name, Parameter.empty)
                found.setdefault(
                    parameter.name, parameter.replace(annotation=hint, default=default)
                )
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters):
            return found, False
        if not _hands_on_keywords(function, parameters[-1].name):
            break
    return found, True


def _hands_on_keywords(function: Any, name: str) -> bool:
    """Whether `**name` goes to the base class and has no other use."""
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):
        return False
    calls = source.partition("super().__init__(")[2].partition(")\n")[0]
    return f"**{name}" in calls and f"{name}." not in source and f"{name}[" not in source


def _hints(function: Any) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except Exception:  # a hint may name what is imported for type checkers only
        return {}


def locate(key: str, path: Any) -> Any:
    """The object at a dotted path. An error inside the user's module keeps its traceback."""
    found: Any = None
    parts = str(path).split(".")
    for count, part in enumerate(parts, 1):
        name = ".".join(parts[:count])
        if count > 1 and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = importlib.import_module(name) if part.isidentifier() else None
        except ModuleNotFoundError as error:
            if error.name not in (name, name.rpartition(".")[0]):
                raise
            raise _not_found(key, path, count - 1, found) from None
    if not callable(found):
        raise UsageError(f"{key}={show(path)} is no class or function.")
    return found


def _not_found(key: str, path: str, wrong: int, parent: Any) -> UsageError:
    parts = path.split(".")
    search = getattr(parent, "__path__", []) if wrong else sys.path
    names = [module.name for module in pkgutil.iter_modules(search)]
    names += [name for name in (dir(parent) if wrong else ()) if not name.startswith("_")]
    near = nearest(parts[wrong], names)
    mended = ".".join([*parts[:wrong], near or "", *parts[wrong + 1 :]])
    advice = f"Did you mean {mended}?" if near else f"There is no {parts[wrong]} to import."
    return UsageError(f"{key}={path} can't be found. {advice}")
