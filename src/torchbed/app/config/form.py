"""The form that the app takes for granted in a stored config. Its values are checked later."""

from typing import Any

from torchbed.app.config.values import Config
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import check_bounds
from torchbed.utils.nested import join_key, nodes
from torchbed.utils.text import printable

_AT_THE_ROOT = {"choices": dict, "changes": list, "callbacks": dict | None, "logger": dict | None}
_ANYWHERE = {"_target_": str, "_args_": list}


def check_form(config: Config, source: object) -> None:
    check_bounds(config, source)
    for key, node in nodes(config):
        types: dict[Any, Any] = _ANYWHERE if key else _ANYWHERE | _AT_THE_ROOT
        for name, value in node.items():
            is_name = isinstance(name, str | float | int if key else str)
            if not (is_name and _is_plain(value) and isinstance(value, types.get(name, object))):
                where = join_key(key, name)
                raise UsageError(
                    printable(f"{source} has a damaged config, at {where}. Restore it.")
                )


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, dict | str | bytes | float | int | None)
