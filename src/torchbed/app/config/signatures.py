"""Finds what a `_target_` names, and the parameters that it takes."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

from torchbed import extras, migrate
from torchbed.app.hydra_compat import get_object
from torchbed.utils.errors import UsageError, nearest, warn_once
from torchbed.utils.hints import ForBaseClass
from torchbed.utils.nested import is_below
from torchbed.utils.settings import Settings
from torchbed.utils.text import show

TRAINER = "torchbed.engine.Trainer"
LIBRARIES = ("torch", "torchvision", "torchmetrics")  # those that are trusted by default


def locate(key: str, path: Any) -> Any:
    """The object at a dotted path. An error inside the user's module keeps its traceback."""
    try:
        found = get_object(str(path))
    except ValueError:  # no dotted name
        found = None
    except ImportError as error:
        cause, parts = error.__cause__, str(path).split(".")
        if isinstance(cause, ModuleNotFoundError):
            _refuse_moved_or_deleted(key, str(path), str(cause.name))
        if isinstance(cause, ModuleNotFoundError) and is_below(str(path), [str(cause.name)]):
            raise _not_found(key, parts, str(cause.name).count(".")) from None
        if isinstance(cause, AttributeError) and cause.name in parts[1:]:
            raise _not_found(key, parts, parts.index(cause.name, 1)) from None
        if cause:
            raise cause from cause.__cause__
        found = None
    if not callable(found):
        raise UsageError(f"{key}={show(path)} is no class or function.")
    return found


def _refuse_moved_or_deleted(key: str, path: str, missing: str) -> None:
    """`missing` is the module that wasn't found: the target's own, or one that it imports."""
    is_own = is_below(path, [missing])
    present = migrate.target(path if is_own else missing)
    extras.refuse_deleted(present)
    if is_own and present != path:
        raise UsageError(f"{key}={path} has moved. Write {present} in its place.")
    if not is_own and present != missing:
        raise UsageError(f"{key}={path} imports {missing}, which has moved. Import {present}.")


def _not_found(key: str, parts: list[str], wrong: int) -> UsageError:
    if wrong:
        parent = get_object(".".join(parts[:wrong]))
        names = [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
        names += [name for name in dir(parent) if not name.startswith("_")]
    else:
        names = [module.name for module in pkgutil.iter_modules(sys.path)]
    near = nearest(parts[wrong], names)
    mended = ".".join([*parts[:wrong], near or "", *parts[wrong + 1 :]])
    advice = f"Did you mean {mended}?" if near else f"There is no {parts[wrong]} to import."
    if_moved = f"If you moved it, add `{'.'.join(parts)}: NEW.NAME` to conf/renamed.yaml."
    return UsageError(f"{key}={'.'.join(parts)} can't be found. {advice} {if_moved}")


def defined_as(target: Any) -> str:
    """`torch.nn.functional.torch.load`, say, is defined as `torch.serialization.load`."""
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__qualname__', None)}"


def signature_owner(key: str, path: Any) -> Any:
    """Like `locate`, but for the trainer it gives `Settings`, whose signature needs no torch."""
    return Settings if path == TRAINER else locate(key, path)


def parameters_of(target: Any) -> tuple[dict[str, Parameter], bool]:
    """Its parameters with their hints, and whether it may take others.

    A class with `**keywords` has its base's parameters too. If they are annotated as
    `ForBaseClass`, it takes no others.
    """
    found: dict[str, Parameter] = {}
    takes_others = False
    for depth, function in enumerate(_initialisers(target)):
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # written in C
            break
        hints, keywords = _hints(function), None
        for parameter in parameters[1:] if isinstance(target, type) else parameters:
            parameter = parameter.replace(annotation=hints.get(parameter.name, Parameter.empty))
            if parameter.kind is Parameter.VAR_KEYWORD:
                keywords = parameter
            elif parameter.kind is not Parameter.VAR_POSITIONAL:
                if depth and parameter.default is Parameter.empty:
                    parameter = parameter.replace(default=None)  # the subclass may supply it
                found.setdefault(parameter.name, parameter)
        if keywords is None:
            return found, takes_others
        takes_others = takes_others or keywords.annotation != ForBaseClass
    return found, True


def positional_names(target: Any) -> list[str]:
    """The parameters that `_args_` fills, in order. A class's `*args` go on to its base."""
    names: list[str] = []
    for function in _initialisers(target):
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # written in C
            break
        parameters = parameters[1:] if isinstance(target, type) else parameters
        positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        names += [each.name for each in parameters if each.kind in positional]
        if all(each.kind is not Parameter.VAR_POSITIONAL for each in parameters):
            break
    return list(dict.fromkeys(names))


def hints_for(target: Any, name: str) -> Iterator[Any]:
    """The parameter's type hint in the target, and then in each of its base classes."""
    for function in _initialisers(target):
        hint = getattr(function, "__annotations__", {}).get(name)
        yield _evaluate(function, name, hint) if isinstance(hint, str) else hint


def _evaluate(function: Any, name: str, hint: str) -> Any:
    """One hint by itself, so that another that can't be evaluated doesn't hide its roles."""
    holder = SimpleNamespace(__annotations__={name: hint})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(holder, scope, include_extras=True)[name]
    except Exception as error:
        if "Annotated" in hint:
            warn_once(f"{function.__qualname__}: any role of {name} is ignored: {error!r}")
        return None


def _initialisers(target: Any) -> list[Any]:
    if not isinstance(target, type):
        return [target]
    return [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]


def _hints(function: Any) -> dict[str, Any]:
    try:
        return get_type_hints(function, include_extras=True)
    except Exception:  # a hint may name what is imported for type checkers only
        return {}
