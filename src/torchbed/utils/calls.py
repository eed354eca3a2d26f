"""Calls a factory from the config with those of the offered arguments that it accepts."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from torchbed.utils.errors import UsageError
from torchbed.utils.hints import check_value
from torchbed.utils.sources import PACKAGE, is_own
from torchbed.utils.text import show


def accepts(factory: Callable[..., Any], name: str) -> bool:
    """Whether `factory` has a parameter `name` that no partial has given a value."""
    given = getattr(factory, "keywords", {}).get(name)
    return given is None and name in inspect.signature(factory).parameters


def build(key: str, factory: Callable[..., Any], *args: Any, **offered: Any) -> Any:
    """`key` is the factory's place in the config, for errors."""
    wanted = {name: x for name, x in offered.items() if x is not None and accepts(factory, name)}
    signature = inspect.signature(factory)
    for name, value in wanted.items():
        check_value(
            f"{key} doesn't fit the data: {name}", value, signature.parameters[name].annotation
        )
    try:
        signature.bind(*args, **wanted)
    except TypeError as error:
        hint = f" Only these are filled in, where known: {', '.join(offered)}." if offered else ""
        raise UsageError(f"{key}: {error}. Set it in the config.{hint}") from None
    try:
        return factory(*args, **wanted)
    except Exception as error:
        blame_arguments(error, key, getattr(factory, "keywords", {}))
        raise


def blame_arguments(error: BaseException, key: str, arguments: Mapping[str, Any]) -> None:
    """Raises a short error if a class has rejected its arguments, and none of the user's code ran.

    The error lists all of the arguments, since only its text could tell which one it means.
    """
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    has_users_code = any(is_own(x) and not x.startswith(str(PACKAGE)) for x in files)
    is_rejection = isinstance(error, ValueError | TypeError | AssertionError | FileNotFoundError)
    given = [
        f"{key}.{name}={show(value)}"
        for name, value in arguments.items()
        if isinstance(value, str | float | int | list)
    ]
    if is_rejection and given and not has_users_code:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f"{key} can't be built: {reason}. It got {' '.join(given)}") from error
