"""Bounds on a config's depth and size. A few lines of YAML can stand for billions of values."""

import re
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NoReturn

import yaml

from torchbed.utils.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 100_000  # Keys, lists and dicts count too, and an alias as all that it stands for.
MAX_CHARACTERS = 10_000_000

_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_TOO_LONG = f"holds more than {MAX_CHARACTERS:,} characters"
_ENDLESS_NUMBER = "holds a number of more than 1,000 digits"  # Converting it takes quadratic time.
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class TooLarge(UsageError):
    """A config is past the bounds."""


def load_yaml(path: Path, loader: Any = _FAST_LOADER) -> Any:
    """Checks the file against the bounds before it builds any value."""
    if path.stat().st_size > MAX_CHARACTERS:
        _refuse(path, _TOO_LONG)
    raw = path.read_bytes()
    if _bracket_depth(raw.decode("latin-1")) > 500:  # libyaml looks ahead, and would fail first.
        _refuse(path, _TOO_DEEP)
    depth = 0
    for event in yaml.parse(raw, _FAST_LOADER):  # Unlike composing, this doesn't recurse.
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            _refuse(path, _TOO_DEEP)
    reader = loader(raw)
    check_bounds(nodes := reader.get_single_node(), path)
    return nodes and reader.construct_document(nodes)


def check_bounds(tree: Any, source: object) -> None:
    """Checks values or YAML's nodes. Their parts may be shared, or contain themselves."""
    waiting, characters = [(tree, 1)], 0
    for value, depth in waiting:
        if isinstance(value, yaml.ScalarNode):
            if value.tag.endswith(("int", "float")) and len(value.value) > 1000:
                _refuse(source, _ENDLESS_NUMBER)
            value = value.value
        elif isinstance(value, yaml.CollectionNode):
            value = (
                list(chain(*value.value)) if isinstance(value, yaml.MappingNode) else value.value
            )
        if isinstance(value, dict | list | tuple):
            if depth > MAX_DEPTH:
                _refuse(source, _TOO_DEEP)
            children = [*value, *value.values()] if isinstance(value, dict) else value
            waiting += [(child, depth + 1) for child in children]
            if len(waiting) > MAX_VALUES:
                _refuse(source, f"holds more than {MAX_VALUES:,} values")
        elif (
            isinstance(value, str | bytes)
            and (characters := characters + len(value)) > MAX_CHARACTERS
        ):
            _refuse(source, _TOO_LONG)
        elif isinstance(value, int) and value.bit_length() > 4000:
            _refuse(source, _ENDLESS_NUMBER)


def check_override(override: str) -> None:
    """Hydra's grammar recurses for each bracket, and its configs for each part of a key."""
    key, _, value = override.partition("=")
    if key.count(".") + _bracket_depth(value.replace("(", "[").replace(")", "]")) > MAX_DEPTH:
        _refuse(f"{override[:30]}...", _TOO_DEEP)
    if re.search(r"\d{1000}", override):
        _refuse(f"{override[:30]}...", _ENDLESS_NUMBER)


def _bracket_depth(text: str) -> int:
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text))
    return max(accumulate(steps, initial=0))


def _refuse(source: object, problem: str) -> NoReturn:
    raise TooLarge(
        f"{source} {problem}, which is past the limit for a config. "
        "Keep bulky values in a file of their own, and name that file."
    )
