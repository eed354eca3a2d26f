"""Rewrites typed overrides, so that Hydra's grammar accepts what users mean."""

import os
import re
import shlex
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader

from torchbed.app.hydra_compat import group_options
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import check_override
from torchbed.utils.text import printable

# By name, not by role: there is no config yet. A sweep's folders are named after the rewritten
# overrides, so changing these words would make stored sweeps start anew.
_QUOTED_WORDS = ("path", "dir", "root", "input", "weights")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(value: object) -> str:
    """A text as one value in Hydra's grammar."""
    if re.fullmatch(r"[A-Za-z_./][\w./+-]*", str(value), re.ASCII):
        return str(value)
    # Quotes and ${ are escaped. Backslashes count double before them and at the end.
    text = re.sub(r"(\\*)('|\$\{|\Z)", lambda m: m[1] * 2 + (m[2] and f"\\{m[2]}"), str(value))
    return f"'{text}'"


def for_shell(key: str, value: object) -> str:
    return shlex.quote(f"{key}={quote(value)}")


def prepare(typed: Sequence[str], loader: ConfigLoader) -> list[str]:
    """Quotes paths, and adds `++` where a signature judges the key and the YAML can't."""
    for override in typed:
        check_override(override)
        _refuse_misspelling(override, loader)
    is_stored = any(key_of(each) == "ckpt_path" and not each.endswith("=null") for each in typed)
    own_nodes = _nodes_with_typed_target(typed)
    prepared = []
    for override in map(quote_path, typed):
        key = key_of(override)
        if override.startswith(key) and "none" in group_options(loader, key):
            # Hydra takes no null for a group on the command line.
            override = re.sub(r"(?<=[=,])null(?=,|\Z)", "none", override)
        is_value = not key.startswith("hydra") and not group_options(loader, key)
        is_open = is_value and (is_stored or key.startswith(own_nodes))
        if is_value and override.startswith("~"):
            override = f"++{key}=null" if is_stored else override
        elif "=" in override and (is_open or _is_sweeper_argument(override)):
            override = "++" + override.lstrip("+")
        prepared.append(override)
    return prepared


def _is_sweeper_argument(override: str) -> bool:
    """An argument of one of the sweeper's own objects, whose class judges it."""
    return re.match(r"\+*hydra\.sweeper\.(?!params\.)\w+\.", override) is not None


def for_printing(typed: list[str]) -> list[str]:
    """The overrides for `--cfg` and its like, which should accept what a run accepts."""
    nodes = _nodes_with_typed_target(typed)
    return ["++" + x.lstrip("+") if x.lstrip("+").startswith(nodes) else x for x in typed]


def _refuse_misspelling(override: str, loader: ConfigLoader) -> None:
    key, _, value = override.partition("=")
    if "\0" in override:
        raise UsageError(f"{printable(override)} can't be read: it holds a null character.")
    if "=" not in override and os.path.isdir(override):
        raise UsageError(f"{override} has no key. Did you mean ckpt_path={override}?")
    if "." in key and value in group_options(loader, group := key.replace(".", "/")):
        raise UsageError(f"{override} chooses from a group, so it is written {group}={value}")


def _nodes_with_typed_target(typed: Sequence[str]) -> tuple[str, ...]:
    return tuple(key[: -len("_target_")] for key in map(key_of, typed) if key.endswith("._target_"))


def quote_path(override: str) -> str:
    key, _, value = override.partition("=")
    is_path = re.split(r"[._]", key)[-1] in _QUOTED_WORDS
    if not is_path or value in ("", "null") or value[0] in "'\"" or "${" in value:
        return override
    is_hydra_syntax = any(char in value for char in ",(\\")  # a sweep, a function or an escape
    is_literal = not is_hydra_syntax or os.path.exists(os.path.expanduser(value))
    return f"{key}={quote(value)}" if is_literal else override
