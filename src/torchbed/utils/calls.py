"""Calls a factory from the config with those of the offered arguments that it accepts."""

import inspect
import re
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from torchbed.utils.errors import UsageError
from torchbed.utils.hints import check_value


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
        blame(error, key, getattr(factory, "keywords", {}))
        raise


def blame(error: BaseException, key: str, arguments: Mapping[str, Any]) -> None:
    """Raises a short error if `error` rejects the value of one of the arguments.

    Neither a signature nor the error's type says which, so this looks for the value in its text.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    from_library = package in ("torch", "torchvision", "torchmetrics")
    if not isinstance(error, ValueError | FileNotFoundError) and not from_library:
        return
    message = str(error).partition("\n")[0]
    quoted: dict[int, str] = {}  # the arguments' names by their place in the message
    for name, value in arguments.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            # In other code's message, a small number is too likely to be there by chance.
            is_named = f"{name}={item}" in message
            if from_library or is_named or (isinstance(item, str) and len(item) > 2):
                whole_word = rf"(?<![\w.-]){re.escape(str(item))}(?!\w|\.\d)"
                for match in re.finditer(whole_word, message):
                    quoted.setdefault(match.start(), name)
    if quoted:
        name = quoted[max(quoted)]
        raise UsageError(f"{key}.{name}={arguments[name]}: {message}") from error
