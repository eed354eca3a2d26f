"""The paths in a config: making them absolute, and finding those that lead nowhere."""

import os
from typing import Any

from torchbed.app.config.graph import graph_nodes
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config, absolute
from torchbed.app.config.yaml_source import CONF, read_yaml
from torchbed.utils.errors import UsageError, nearest
from torchbed.utils.nested import join_key
from torchbed.utils.roles import Role


def make_absolute(config: Config, start: str) -> None:
    """So that the stored config works from any folder. What doesn't exist stays as typed."""
    roles = Roles(config)
    for key, node in graph_nodes(config):
        for name, value in node.items():
            if type(value) not in (str, int) or value in ("", "???"):
                continue
            path = absolute(value, start)
            is_download_folder = (key, name) == ("data", "root") and "download" in node
            # The disk is asked first, since asking for a role imports the target, and torch.
            if is_download_folder or (
                os.path.exists(path) and roles.of(key, node, name) & {Role.INPUT_PATH, Role.PATH}
            ):
                node[name] = path


def check_inputs(graph: Config, only_root: bool = False) -> None:
    """Refuses an input path that doesn't exist. The root's are known without torch."""
    roles = Roles(graph)
    for key, node in graph_nodes(graph):
        for name, value in node.items():
            is_named = isinstance(value, str) and value and not (key and only_root)
            if is_named and Role.INPUT_PATH in roles.of(key, node, name):
                require(join_key(key, name), value)


def check_data_root(data: Config, option: str | None) -> None:
    """`check_inputs` for the commonest typo, before torch loads and so without roles.

    A data option that leaves its `root` null expects the user to name a folder that exists.
    """
    for path in CONF.glob("data/*.yaml"):
        if path.stem == option and isinstance(data.get("root"), str):
            written = read_yaml(path)[1]
            if written.get("_target_") == data.get("_target_") and written.get("root", "") is None:
                require("data.root", data["root"])


def require(key: str, path: str) -> None:
    if not os.path.exists(path):
        parent, name = os.path.split(absolute(path))
        near = os.path.isdir(parent) and nearest(name, os.listdir(parent))
        advice = f" Did you mean {near}?" if near else ""
        raise UsageError(f"{key}={path} does not exist.{advice}")


def rebase(value: Any, old: str | None, new: str | None) -> Any:
    """A path below `old` as the same path below `new`. Other values stay."""
    if old and new and isinstance(value, str) and (value + os.sep).startswith(old + os.sep):
        return new + value.removeprefix(old)
    return value
