"""Keeps a stored config from choosing where anything is written, or which files are copied."""

import logging
import os
from pathlib import Path
from typing import Any

from torchbed.app.config.conventions import UNDECLARED_PATH
from torchbed.app.config.graph import graph_nodes
from torchbed.app.config.roles import Roles
from torchbed.app.config.signatures import defined_as, locate, positional_names
from torchbed.app.config.values import Config
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below, join_key, lookup
from torchbed.utils.roles import Role
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

# These data sets of torchvision make a folder, below their root, even if they don't download.
_MAKE_FOLDER = {"Caltech101": "caltech101", "Caltech256": "caltech256", "INaturalist": ""}


class _Arguments:
    """A node's arguments by name, whether they are given by name or in `_args_`."""

    def __init__(self, key: str, node: Config, own_keys: list[str]) -> None:
        self.key, self.node, self.own_keys = key, node, own_keys
        self.by_position: list[str] = []
        if node.get("_args_") and "_target_" in node:
            names = positional_names(locate(f"{key}._target_", node["_target_"]))
            self.by_position = names[: len(node["_args_"])]

    def as_dict(self) -> Config:
        return {
            **self.node,
            **dict(zip(self.by_position, self.node.get("_args_") or (), strict=False)),
        }

    def is_typed(self, name: str) -> bool:
        written = "_args_" if name in self.by_position else name
        return is_below(join_key(self.key, written), self.own_keys)

    def set(self, name: str, value: Any) -> None:
        if name in self.by_position:
            self.node["_args_"][self.by_position.index(name)] = value
        else:
            self.node[name] = value


def drop_outputs(config: Config, own_keys: list[str], composed: Config) -> None:
    """`own_keys` are those that the user has typed, and `composed` is their own config."""
    roles = Roles(config)
    for key, node in graph_nodes(config):
        arguments = _Arguments(key, node, own_keys)
        _drop_output_paths(arguments, roles)
        _replace_local_values(arguments, roles, composed)
        _forbid_download(arguments, roles, composed["paths"]["data_dir"])


def _replace_local_values(arguments: _Arguments, roles: Roles, composed: Config) -> None:
    defaults, own_node = roles.defaults(arguments.node), lookup(composed, arguments.key) or {}
    for name, value in arguments.as_dict().items():
        is_local = Role.LOCAL in roles.of(arguments.key, arguments.node, name)
        if is_local and not arguments.is_typed(name):
            arguments.set(name, own := lookup(own_node, str(name)) or defaults.get(name))
            if value and value != own:
                _warn_of_dropped(join_key(arguments.key, name))


def _warn_of_dropped(key: str) -> None:
    log.warning("%s is not taken from a stored config: type it again.", printable(key))


def _drop_output_paths(arguments: _Arguments, roles: Roles) -> None:
    defaults = roles.defaults(arguments.node)
    for name, value in arguments.as_dict().items():
        key, default = join_key(arguments.key, name), defaults.get(name)
        if isinstance(value, float | int | None) or value == default or arguments.is_typed(name):
            continue
        if Role.OUTPUT_PATH in (found := roles.of(arguments.key, arguments.node, name)):
            arguments.set(name, default)
            _warn_of_dropped(key)
        elif UNDECLARED_PATH in found:
            log.warning(
                "%s comes from the stored config. If that path is only read, declare it as "
                "Role.INPUT_PATH, and else as Role.OUTPUT_PATH: see docs/roles.md.",
                printable(f"{key}={show(value)}"),
            )


def _forbid_download(arguments: _Arguments, roles: Roles, own_data_dir: str) -> None:
    """Except into the user's own data folder. `root` and `download` are torchvision's names."""
    given = arguments.as_dict()
    root = Path(os.path.normpath(str(given.get("root"))))
    if root.is_relative_to(own_data_dir) or any(map(arguments.is_typed, ("root", "download"))):
        return
    if given.get("download", "root" in given and roles.defaults(arguments.node).get("download")):
        arguments.set("download", False)
    if "root" in given and "_target_" in given:
        target = locate(f"{arguments.key}._target_", given["_target_"])
        bases = [defined_as(base) for base in getattr(target, "__mro__", ())]
        names = [name.rpartition(".")[2] for name in bases if is_below(name, ["torchvision"])]
        for name in _MAKE_FOLDER.keys() & names:
            # Not `root` itself, which is tidied: a/missing/.. would be made on the way.
            if not os.path.isdir(folder := os.path.join(str(given["root"]), _MAKE_FOLDER[name])):
                key = join_key(arguments.key, "root")
                raise UsageError(printable(f"{folder} does not exist. Type its place: {key}=..."))
