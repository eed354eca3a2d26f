"""Overrides as text: what users type, and what the output suggests that they type."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from torchbed.app.masking import move_url_passwords
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.limits import check_override

# A value that starts like this is meant as Hydra's syntax, and never as plain text.
_SYNTAX = re.compile(
    r"""[\[{'"]|(choice|range|interval|tag|sort|shuffle|glob|int|float|str|bool)\("""
)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote(value: object) -> str:
    """Returns a text as one value in Hydra's grammar, with no interpolation."""
    if re.fullmatch(r"[A-Za-z_./][\w./+-]*", str(value), re.ASCII):
        return str(value)
    return _in_quotes(re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value)))


def for_shell(key: str, value: object) -> str:
    return shlex.quote(f"{key}={quote(value)}")


def parse(override: str) -> Override:
    """Takes a value as text where Hydra's grammar rejects it, as it does `lr=0.1/café (2)`."""
    check_override(override)
    key, _, value = (override := move_url_passwords(override)).partition("=")
    parser = OverridesParser.create()
    may_be_sweep = "," in value and not os.path.exists(os.path.expanduser(value))
    with suppress(HydraException):
        parsed = parser.parse_overrides([override])[0]
        if may_be_sweep or "," not in value:  # A comma in an existing path starts no sweep.
            return parsed
    if value and not (may_be_sweep or _SYNTAX.match(value)):
        with suppress(HydraException):
            return parser.parse_overrides([f"{key}={_in_quotes(value)}"])[0]
    if value.startswith("(") and may_be_sweep:
        raise UsageError(f"{override} can't be read. Write a list as [a,b].")
    if os.path.isdir(override):
        raise UsageError(f"{override} has no key. Did you mean ckpt_path={override}?")
    advice = """Write key=value, and quote text with special characters: "key='a=b'"."""
    if value.startswith(("[", "{")):
        advice = """Write "key=['é','a=b']" or "key={a:'é'}": quote special items, but no key."""
    raise UsageError(f"{override} can't be read. {advice}")


def values_of(parsed: Override) -> list[Any]:
    return list(parsed.sweep_iterator()) if parsed.is_choice_sweep() else [parsed.value()]


def prepare(typed: Sequence[str], loader: ConfigLoader) -> list[str]:
    """Returns the overrides as Hydra must get them. `++` goes where no YAML file can judge a key.

    Those are the keys of a stored config, of a typed `_target_` and of the sweeper's objects.
    """
    is_stored = any(key_of(each) == "ckpt_path" and not each.endswith("=null") for each in typed)
    own = tuple(key[: -len("_target_")] for key in map(key_of, typed) if key.endswith("._target_"))
    prepared = []
    for parsed in map(parse, typed):
        override = str(parsed.input_line)
        key, value = key_of(override), override.partition("=")[2]
        if "\0" in override:
            raise UsageError(f"{override} can't be read: it holds a null character.")
        if "." in key and value in options_of(group := key.replace(".", "/"), loader):
            raise UsageError(f"{override} chooses from a group, so it is written {group}={value}")
        if options := options_of(key, loader):
            override = _choose(parsed, options)
        elif key.startswith("hydra"):
            if re.match(r"hydra\.sweeper\.(?!params\.)\w+\.", key) and not parsed.is_delete():
                override = f"++{key}={value}"
        elif parsed.is_delete():
            override = f"++{key}=null" if is_stored else override
        elif is_stored or key.startswith(own):
            override = f"++{key}={value}"
        prepared.append(override)
    return prepared


def options_of(key: str, loader: ConfigLoader) -> list[str]:
    """Empty for a key that is no group. Asking the loader alone would copy all its sources."""
    is_group = re.fullmatch(r"[\w/-]+", key) and any(x.is_group(key) for x in loader.get_sources())
    return loader.get_group_options(key) if is_group else []


def _choose(parsed: Override, options: list[str]) -> str:
    """Hydra takes neither null nor a number for a group, and would end with a traceback."""
    override = str(parsed.input_line)
    if parsed.is_delete():
        return override
    for value in values_of(parsed):
        if value is None and "none" in options:
            override = re.sub(r"(?<=[=,])null(?=,|\Z)", "none", override)
        elif isinstance(value, int | float):
            raise UsageError(
                f"{key_of(override)}={value} is not an option. {suggest(value, options)}"
            )
    return override


def _in_quotes(text: str) -> str:
    """Backslashes count double before a quote and at the end."""
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), text) + "'"
