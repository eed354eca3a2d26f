"""The paths in a config: making them absolute, and finding those that lead nowhere."""

import os
from collections.abc import Sequence
from typing import Any

from torchbed.app.config.conventions import is_download_folder
from torchbed.app.config.graph import graph_nodes
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config, absolute
from torchbed.app.config.yaml_source import options_of, read_yaml
from torchbed.utils.errors import UsageError, nearest
from torchbed.utils.nested import is_below, join_key
from torchbed.utils.roles import Role


def make_absolute(config: Config, start: str, only: Sequence[str] | None = None) -> Config:
    """So that the stored config works from any folder. What doesn't exist stays as typed.

    `only` limits this to some keys. Returns the values that it replaced, by their keys.
    """
    roles, replaced = Roles(config), {}
    for parent, node in graph_nodes(config):
        for name, value in node.items():
            key = join_key(parent, name)
            if only is not None and not is_below(key, only):
                continue
            if is_download_folder(key, node) and _may_be_path(value):
                new: Any = absolute(value, start)
            else:
                new = _absolute_if_there(value, start)
                # The disk is asked first, since asking for a role imports the target, and torch.
                if new == value or not roles.of(parent, node, name) & {Role.INPUT_PATH, Role.PATH}:
                    continue
            node[name], replaced[key] = new, value
    return replaced


def _absolute_if_there(value: Any, start: str) -> Any:
    if isinstance(value, list):
        return [_absolute_if_there(each, start) for each in value]
    is_there = _may_be_path(value) and os.path.exists(absolute(value, start))
    return absolute(value, start) if is_there else value


def _may_be_path(value: Any) -> bool:
    """YAML reads a folder's name like 2024 as a number."""
    return type(value) in (str, int) and value not in ("", "???")


def check_inputs(graph: Config) -> None:
    """Refuses an input path that doesn't exist."""
    roles = Roles(graph)
    for key, node in graph_nodes(graph):
        _check_inputs_in(key, node, roles)


def check_root_inputs(graph: Config) -> None:
    """The part of `check_inputs` that needs no torch."""
    _check_inputs_in("", graph, Roles(graph))


def _check_inputs_in(parent: str, node: Config, roles: Roles) -> None:
    for name, value in node.items():
        entries = value if isinstance(value, list) else [value]
        texts = [entry for entry in entries if entry and isinstance(entry, str)]
        if texts and Role.INPUT_PATH in roles.of(parent, node, name):
            for path in texts:
                require(join_key(parent, name), path)


def check_data_root(data: Config, option: str | None) -> None:
    """`check_inputs` for the commonest typo, before torch loads and so without roles.

    A data option that leaves its `root` null expects the user to name a folder that exists.
    """
    if isinstance(data.get("root"), str) and (path := options_of("data").get(str(option))):
        written = read_yaml(path)[1]
        if written.get("_target_") == data.get("_target_") and written.get("root", "") is None:
            require("data.root", data["root"])


def require(key: str, path: str) -> None:
    if not os.path.exists(path):
        parent, name = os.path.split(absolute(path))
        near = os.path.isdir(parent) and nearest(name, os.listdir(parent))
        advice = f" Did you mean {near}?" if near else ""
        raise UsageError(f"{key}={path} does not exist.{advice}")


def rebase(value: Any, old: Any, new: Any) -> Any:
    """A path below `old` as the same path below `new`. Other values stay."""
    are_paths = all(each and isinstance(each, str) for each in (value, old, new))
    if are_paths and (value + os.sep).startswith(old + os.sep):
        return new + value.removeprefix(old)
    return value
