"""Nested dicts under dotted keys."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Config = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. Lists are values."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def lookup(tree: Any, key: str) -> Any:
    """The value under a dotted key, or None."""
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, Mapping) else None
    return tree


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[last] = value


def is_below(key: str, parents: Iterable[str]) -> bool:
    """Whether the dotted name is one of `parents`, or lies inside one."""
    return any(f"{key}.".startswith(f"{parent.rstrip('.')}.") for parent in parents)


def nodes(tree: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every dict in the tree under its dotted key, also inside lists."""
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(tree, dict):
        yield key, tree
        children = tree.items()
    elif isinstance(tree, list | tuple):
        children = enumerate(tree)
    for name, child in children:
        yield from nodes(child, join_key(key, name))


def join_key(parent: str, name: object) -> str:
    return f"{parent}.{name}" if parent else str(name)


def map_values(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns a copy of the dicts and lists, with the function's result for every other value."""
    if isinstance(tree, dict):
        return {name: map_values(function, value) for name, value in tree.items()}
    return [map_values(function, x) for x in tree] if isinstance(tree, list) else function(tree)
