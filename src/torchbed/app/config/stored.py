"""Reads a run's stored config, and takes from it only what is safe."""

import copy
import os
import re
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from torchbed import migrate
from torchbed.app.config.form import check_form
from torchbed.app.config.graph import graph_of
from torchbed.app.config.kinds import check_kinds
from torchbed.app.config.masking import mask_retyped
from torchbed.app.config.outputs import drop_outputs
from torchbed.app.config.overlay import apply_typed
from torchbed.app.config.overrides import key_of
from torchbed.app.config.paths import make_absolute, rebase, require
from torchbed.app.config.trust import check_trust
from torchbed.app.config.values import Config, typed_overrides
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import check_value
from torchbed.utils.limits import TooLarge
from torchbed.utils.nested import assign, lookup, nodes
from torchbed.utils.runs import Run, find_checkpoint, real_path
from torchbed.utils.text import show

_NEVER_TAKEN = ("_target_", "paths", "trusted_targets", "ckpt_path", "mode", "input")


class Stored(NamedTuple):
    config: Config
    checkpoint: Path | None  # a run to continue may have stopped before it had one
    evaluating_callbacks: list[str]  # the names of those with an `on_evaluate`


def read(path: str, prefer: str) -> Stored:
    require("ckpt_path", path)
    run, checkpoint, saved = Run(path, missing_ok=True), None, {}
    try:
        config = run.config
    except UsageError as error:
        if isinstance(error, TooLarge) or not run.checkpoints:
            raise
    if run.checkpoints or prefer != "last" or not config:
        from torchbed.engine import checkpoints

        checkpoint = real_path(find_checkpoint(run.folder, prefer))
        saved = checkpoints.read(checkpoint, lazily=True)
        config = saved["config"]
    groups = [lookup(config, group) for group in ("model", "data", "trainer")]
    if not all(isinstance(group, dict) and "_target_" in group for group in groups):
        raise UsageError(
            f"{path} has no config, as if from a script. Pass it to Trainer's methods."
        )
    check_form(config, checkpoint or path)
    names = saved.get("evaluating_callbacks")
    evaluating = [name for name in names if isinstance(name, str)] if type(names) is list else []
    return Stored(migrate.config(config), checkpoint, evaluating)


def adopt(stored: Config, composed: Config, hydra: DictConfig) -> Config:
    """The stored config with what was typed on top.

    `composed` is the default config with the typed values. It also supplies the keys that are
    never taken from a stored config, and those that are newer than it.
    """
    typed = typed_overrides(hydra)
    for group in ("model", "data", "trainer", "paths"):
        if group in map(key_of, typed) and group not in composed:
            raise UsageError(f"~{group}: a run needs its {group}. Leave it out, to keep the run's.")
    taken = {key: value for key, value in stored.items() if key not in _NEVER_TAKEN}
    config = copy.deepcopy({**composed, **taken})
    if not re.fullmatch(r"\w[\w .-]*", str(config["name"])):  # it becomes part of a path
        config["name"] = composed["name"]
    _find_data(config, lookup(stored, "paths.data_dir"), "paths.data_dir" in map(key_of, typed))
    own_keys = apply_typed(config, composed, hydra)
    check_value("trusted_targets", config["trusted_targets"], list[str])
    mask_retyped(config, stored)
    foreign = _stored_part(config, composed, own_keys)
    check_trust(foreign, config["trusted_targets"])
    check_kinds(foreign)
    # A stored name stays a name.
    make_absolute(config, hydra.runtime.cwd, only=[*own_keys, *_NEVER_TAKEN])
    drop_outputs(config, own_keys, composed)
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
        if key.endswith("._target_") and lookup(part, key) is not None:
            del lookup(part, key.removesuffix("._target_"))["_target_"]
        elif lookup(part, key) is not None:
            assign(part, key, None)
    return part
