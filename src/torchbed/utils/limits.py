"""Bounds on a config's depth and size. A few lines of YAML can stand for billions of values."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from torchbed.utils.errors import UsageError
from torchbed.utils.text import decode, printable

MAX_DEPTH = 32
MAX_VALUES = 100_000  # keys, lists and dicts count too, and an alias counts as what it stands for
MAX_CHARACTERS = 10_000_000

SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ENDLESS_NUMBER = re.compile(r"[-+]?\d[\w:.]{1000,}")  # converting it takes quadratic time


class TooLarge(UsageError):
    """A config is past the bounds."""


class _Tally:
    def __init__(self, source: object) -> None:
        self.source, self.values, self.characters = source, 0, 0

    def add(self, depth: int, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise _too_large(self.source, f"is nested more than {MAX_DEPTH} deep")
        if self.values > MAX_VALUES:
            raise _too_large(self.source, f"holds more than {MAX_VALUES:,} values")
        if self.characters > MAX_CHARACTERS:
            raise _too_large(self.source, f"holds more than {MAX_CHARACTERS:,} characters")


def read_bounded_yaml(path: Path) -> str:
    """The file's text, once a pass that builds nothing has found it within the bounds."""
    _Tally(path).add(0, 0, path.stat().st_size)
    text, tally = decode(path.read_bytes()), _Tally(path)
    anchors: dict[str, tuple[int, int, int]] = {}  # each one's height, values and characters
    opened: list[tuple[str | None, int, int]] = []  # each collection's anchor, and the tally then
    deepest = [0]  # the greatest depth reached in the file, and in each open collection
    for event in _events(text, path):
        size = 0, 0, 0
        if isinstance(event, yaml.ScalarEvent):
            size = 0, 1, len(event.value)
            if event.anchor:
                anchors[event.anchor] = size
            if (event.tag or not event.style) and _ENDLESS_NUMBER.match(event.value):
                raise _too_large(path, "holds a number of more than 1,000 digits")
        elif isinstance(event, yaml.AliasEvent):
            is_circular = any(anchor == event.anchor for anchor, _, _ in opened)
            size = (MAX_DEPTH, 0, 0) if is_circular else anchors.get(str(event.anchor), size)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, tally.values, tally.characters))
            deepest.append(0)
            size = 0, 1, 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, characters = opened.pop()
            size = deepest.pop() - len(opened), 0, 0
            if anchor:
                anchors[anchor] = size[0], tally.values - values, tally.characters - characters
        tally.add(len(opened) + size[0], *size[1:])
        deepest[-1] = max(deepest[-1], len(opened) + size[0])
    return text


def _events(text: str, path: Path) -> Iterator[yaml.Event]:
    try:
        yield from yaml.parse(text, SAFE_LOADER)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has a limit too
            _Tally(path).add(MAX_DEPTH + 1, 0, 0)
        raise


def check_bounds(tree: Any, source: object) -> None:
    """For values in memory, which may share their parts or contain themselves."""
    tally, waiting = _Tally(source), [(tree, 0)]
    tally.add(0, 1, 0)
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict | list | tuple):
            children = [*value, *value.values()] if isinstance(value, dict) else value
            tally.add(depth + 1, len(children), 0)
            waiting += [(child, depth + 1) for child in children]
        elif isinstance(value, str | bytes):
            tally.add(depth, 0, len(value))
        elif isinstance(value, int) and value.bit_length() > 4000:
            raise _too_large(source, "holds a number of more than 1,000 digits")


def check_override(override: str) -> None:
    """Hydra's grammar recurses for each bracket, and its configs for each part of a key."""
    key, _, value = override.partition("=")
    depth, tally = key.count("."), _Tally(f"{override[:30]}...")
    tally.add(depth, value.count(","), 0)
    for bracket in re.findall(r"[][(){}]", value):
        depth += 1 if bracket in "[({" else -1
        tally.add(depth, 0, 0)
    if re.search(r"\d{1000}", override):
        raise _too_large(tally.source, "holds a number of more than 1,000 digits")


def _too_large(source: object, problem: str) -> TooLarge:
    return TooLarge(
        f"{printable(source)} {problem}, which is past the limit for a config. "
        "Keep bulky values in a file of their own, and name that file."
    )
