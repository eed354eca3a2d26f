"""The paths in a config: making them absolute, and finding those that lead nowhere."""

import os
from collections.abc import Sequence
from typing import Any

from torchbed.app.compose import absolute
from torchbed.app.graph import graph_nodes
from torchbed.app.roles import Roles
from torchbed.utils.errors import UsageError, nearest
from torchbed.utils.nested import Config, is_below, join_key
from torchbed.utils.roles import Role


def make_absolute(config: Config, start: str, only: Sequence[str] | None = None) -> Config:
    """Makes the stored config work from any folder. What doesn't exist stays as it was typed.

    `only` limits this to some keys. Returns the values that it replaced, by their keys.
    """
    roles, replaced = Roles(config), {}
    for parent, node in graph_nodes(config):
        for name, value in node.items():
            key = join_key(parent, name)
            if only is None or is_below(key, only):
                will_be_made = key == "data.root" and "download" in node
                new = _absolute_if_there(value, start, will_be_made)
                # The disk is asked first, since asking for a role imports the target, and torch.
                if new != value and (will_be_made or roles.has(key, Role.INPUT_PATH, Role.PATH)):
                    node[name], replaced[key] = new, value
    return replaced


def check_inputs(graph: Config) -> None:
    """Refuses an input path that doesn't exist."""
    roles = Roles(graph)
    for parent, node in graph_nodes(graph):
        for name, value in node.items():
            for path in value if isinstance(value, list) else [value]:
                is_missing = path and isinstance(path, str) and not os.path.exists(path)
                if is_missing and roles.has(key := join_key(parent, name), Role.INPUT_PATH):
                    raise missing_path(key, path)


def missing_path(key: str, path: str) -> UsageError:
    parent, name = os.path.split(absolute(path))
    near = os.path.isdir(parent) and nearest(name, os.listdir(parent))
    return UsageError(f"{key}={path} does not exist." + (f" Did you mean {near}?" if near else ""))


def rebase(value: Any, old: Any, new: Any) -> Any:
    """Returns a path below `old` as the same path below `new`. Other values stay."""
    are_paths = all(each and isinstance(each, str) for each in (value, old, new))
    if are_paths and (value + os.sep).startswith(old + os.sep):
        return new + value.removeprefix(old)
    return value


def _absolute_if_there(value: Any, start: str, will_be_made: bool = False) -> Any:
    if isinstance(value, list):
        return [_absolute_if_there(each, start) for each in value]
    # Hydra reads a folder's name like 2024 as a number.
    may_be_path = type(value) in (str, int) and value not in ("", "???")
    is_there = may_be_path and (will_be_made or os.path.exists(absolute(value, start)))
    return absolute(value, start) if is_there else value
