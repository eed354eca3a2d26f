"""Reads a run's stored config, and takes from it only what is safe."""

import copy
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchbed.app.config.conventions import UNDECLARED_PATH
from torchbed.app.config.graph import graph_nodes, graph_of
from torchbed.app.config.overlay import apply_typed
from torchbed.app.config.overrides import key_of
from torchbed.app.config.paths import make_absolute, rebase, require
from torchbed.app.config.roles import Roles
from torchbed.app.config.trust import check_trust
from torchbed.app.config.values import Config
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import assign, is_below, join_key, lookup, nodes
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, find_checkpoint, follow_renaming
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

_NEVER_TAKEN = ("_target_", "paths", "trusted_targets", "ckpt_path", "mode", "input")


class Stored(NamedTuple):
    config: Config
    checkpoint: Path | None  # a run to continue may have stopped before it had one
    evaluating_callbacks: list[str]  # the names of those with an `on_evaluate`


def read(path: str, prefer: str) -> Stored:
    require("ckpt_path", path)
    run, checkpoint, saved = Run(path, missing_ok=True), None, {}
    if not (prefer == "last" and not run.checkpoints and (config := run.config)):
        from torchbed.engine import checkpoints

        checkpoint = find_checkpoint(run.folder, prefer).resolve()
        saved = checkpoints.read(checkpoint)
        config = saved["config"]
    groups = ("model", "data", "trainer")
    if not isinstance(config, dict) or not all(isinstance(config.get(g), dict) for g in groups):
        raise UsageError(
            f"{path} has no config, as if from a script. Pass it to Trainer's methods."
        )
    return Stored(follow_renaming(config), checkpoint, saved.get("evaluating_callbacks", []))


def adopt(stored: Config, composed: Config, typed: Sequence[str], cwd: str) -> Config:
    """The stored config with what was typed on top.

    `composed` is the default config with the typed values. It also supplies the keys that are
    never taken from a stored config, and those that are newer than it.
    """
    taken = {key: value for key, value in stored.items() if key not in _NEVER_TAKEN}
    config = copy.deepcopy({**composed, **taken})
    if not re.fullmatch(r"\w[\w .-]*", str(config["name"])):  # it becomes part of a path
        config["name"] = composed["name"]
    _find_data(config, lookup(stored, "paths.data_dir"), "paths.data_dir" in map(key_of, typed))
    own_keys = apply_typed(config, composed, typed)
    check_trust(_stored_part(config, composed, own_keys), config["trusted_targets"])
    make_absolute(config, cwd, only=[*own_keys, *_NEVER_TAKEN])  # a stored name stays a name
    _drop_outputs(config, own_keys)
    _forbid_downloads(config, own_keys, composed["paths"]["data_dir"])
    return config


def refuse_change(key: str, old: object, new: object, reason: str) -> UsageError:
    return UsageError(
        f"{key}={show(new)} can't replace the run's {show(old)}: {reason}. "
        "Leave it out, or start a new run with weights_path instead of ckpt_path."
    )


def _find_data(config: Config, stored_dir: object, is_typed: bool) -> None:
    """Keeps the stored data folder if this machine has it, and else moves the paths below it."""
    if isinstance(stored_dir, str) and os.path.isdir(stored_dir) and not is_typed:
        config["paths"]["data_dir"] = stored_dir
    elif isinstance(stored_dir, str):
        own_dir = config["paths"]["data_dir"]
        for _, node in nodes(config["data"]):
            node.update({name: rebase(x, stored_dir, own_dir) for name, x in node.items()})


def _stored_part(config: Config, composed: Config, own_keys: list[str]) -> Config:
    """All that may reach `instantiate`, less what is known to be the user's own."""
    part = graph_of(config)
    for key in _NEVER_TAKEN:
        if key in part and part[key] == composed.get(key):
            del part[key]
    for key in own_keys:
        if lookup(part, key) is not None:
            assign(part, key, None)
    return part


def _drop_outputs(config: Config, own_keys: list[str]) -> None:
    """Keeps a stored config from choosing where anything is written."""
    roles = Roles(config)
    for parent, node in graph_nodes(config):
        defaults = roles.defaults(node)
        for name, value in node.items():
            key, default = join_key(parent, name), defaults.get(name)
            if isinstance(value, float | int | None) or value == default or is_below(key, own_keys):
                continue
            if Role.OUTPUT_PATH in (found := roles.of(parent, node, name)):
                node[name] = default
                log.warning("%s is not taken from a stored config: type it again.", printable(key))
            elif UNDECLARED_PATH in found:
                log.warning(
                    "%s comes from the stored config. If that path is only read, declare it as "
                    "Role.INPUT_PATH, and else as Role.OUTPUT_PATH: see docs/roles.md.",
                    printable(f"{key}={show(value)}"),
                )


def _forbid_downloads(config: Config, own_keys: list[str], own_data_dir: str) -> None:
    """Except into the user's own data folder. `root` and `download` are torchvision's names."""
    roles = Roles(config)
    for key, node in nodes(config["data"], "data"):
        downloads = node.get("download", "root" in node and roles.defaults(node).get("download"))
        is_own_folder = Path(os.path.normpath(str(node.get("root")))).is_relative_to(own_data_dir)
        is_typed = is_below(f"{key}.root", own_keys) or is_below(f"{key}.download", own_keys)
        if downloads and not (is_own_folder or is_typed):
            node["download"] = False
