"""Reads a run's stored config, and lays what was typed on top. Hydra can't compose it again."""

import copy
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from torchbed import migrate
from torchbed.app import gate, paths
from torchbed.app.compose import GROUPS, typed_overrides
from torchbed.app.masking import mask_retyped
from torchbed.app.overrides import key_of
from torchbed.app.roles import Roles
from torchbed.app.yaml_source import OVERLAYS, read_yaml
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import TooLarge, check_bounds
from torchbed.utils.nested import Config, assign, join_key, lookup, nodes
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, find_checkpoint, real_path
from torchbed.utils.sources import CONF

_NEVER_TAKEN = (
    *("_target_", "paths", "trusted_targets", "ckpt_path"),
    *("mode", "input", "accept_changed_code"),
)
_TYPES = {"_target_": str, "_args_": list}
_TYPES_AT_ROOT = {"choices": dict, "changes": list, "callbacks": dict | None, "logger": dict | None}


class Stored(NamedTuple):
    config: Config
    checkpoint: Path | None  # A run may have stopped before it had one.
    evaluating_callbacks: list[str]  # the names of those with an `on_evaluate`


def read(path: str, prefer: str) -> Stored:
    """Reads a checkpoint's config. For a run's folder, `prefer` is "best" or "last"."""
    if not os.path.exists(path):
        raise paths.missing_path("ckpt_path", path)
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
    if any(lookup(config, f"{group}._target_") is None for group in ("model", "data", "trainer")):
        raise UsageError(
            f"{path} has no config, as if from a script. Pass it to Trainer's methods."
        )
    check_form(config, checkpoint or path)
    names = saved.get("evaluating_callbacks")
    evaluating = [name for name in names if isinstance(name, str)] if type(names) is list else []
    return Stored(migrate.config(config), checkpoint, evaluating)


def check_form(config: Config, source: object) -> None:
    """Checks the types that the code takes for granted. The values are checked later."""
    check_bounds(config, source)
    for key, node in nodes(config):
        types: dict[Any, Any] = _TYPES if key else _TYPES | _TYPES_AT_ROOT
        for name, value in node.items():
            is_name = isinstance(name, str | float | int if key else str)
            if not (is_name and _is_plain(value) and isinstance(value, types.get(name, object))):
                where = join_key(key, name)
                raise UsageError(f"{source} has a damaged config, at {where}. Restore it.")


def adopt(stored: Config, composed: Config, hydra: DictConfig) -> Config:
    """Returns the stored config with what was typed on top, once it has passed the gate.

    `composed` is the default config with the typed values. It also supplies the keys that are
    never taken from a stored config, and those that are newer than it.
    """
    typed = sorted(map(key_of, typed_overrides(hydra)), key=lambda key: key.count("."))
    taken = {key: value for key, value in stored.items() if key not in _NEVER_TAKEN}
    config = copy.deepcopy(composed | taken)
    if not re.fullmatch(r"\w[\w .-]*", str(config["name"])):  # It becomes part of a path.
        config["name"] = composed["name"]
    for group in ("model", "data", "trainer", "paths"):
        if group in typed and group not in composed:
            raise UsageError(f"~{group}: a run needs its {group}. Leave it out, to keep the run's.")
    _find_data(config, lookup(stored, "paths.data_dir"), "paths.data_dir" in typed)

    own_keys = [key for key in _NEVER_TAKEN if config.get(key) == composed.get(key)]
    for key in typed:  # Groups come first.
        if key == "trainer":
            _apply_trainer(config, composed, hydra)
        is_group = key in (*GROUPS, "paths", *OVERLAYS) or "/" in key
        own_keys += (_apply_group if is_group else _apply_value)(key, config, composed)
    mask_retyped(config, stored)
    gate.admit(config, own_keys, composed)
    paths.make_absolute(config, hydra.runtime.cwd, only=own_keys)  # A stored name stays a name.
    return config


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, dict | str | bytes | float | int | None)


def _find_data(config: Config, stored_dir: object, is_typed: bool) -> None:
    """Keeps the stored data folder if this machine has it, and else moves the paths below it."""
    if isinstance(stored_dir, str) and os.path.isdir(stored_dir) and not is_typed:
        config["paths"]["data_dir"] = stored_dir
    elif isinstance(stored_dir, str):
        own_dir = config["paths"]["data_dir"]
        for _, node in nodes(config["data"]):
            node.update({name: paths.rebase(x, stored_dir, own_dir) for name, x in node.items()})


def _apply_group(group: str, config: Config, composed: Config) -> list[str]:
    """Returns the keys that are now the user's own."""
    option = composed["choices"].get(group)
    is_same = option is not None and option == config["choices"].get(group)
    if option:
        config["choices"][group] = option
    if group in OVERLAYS:
        if option and not is_same:
            raise UsageError(
                f"{group}={option} can't be laid over a stored config. Type the values to change, "
                "or start a new run with weights_path=..."
            )
    elif group in ("callbacks", "logger"):  # Those that stay keep their settings.
        earlier, chosen = config.get(group) or {}, composed.get(group) or {}
        config[group] = {name: earlier.get(name) or node for name, node in chosen.items()}
        return [f"{group}.{name}" for name in chosen if not earlier.get(name)]
    elif group != "trainer" and not is_same:
        key = group.replace("/", ".")
        assign(config, key, copy.deepcopy(lookup(composed, key)))
        return [key]
    return []


def _apply_trainer(config: Config, composed: Config, hydra: DictConfig) -> None:
    """A trainer option chooses hardware. Its defaults must not reset the run's limits."""
    folders = [*(source.path for source in hydra.runtime.config_sources), CONF]
    files = (Path(folder, "trainer/default.yaml") for folder in folders)
    defaults, roles = read_yaml(next(filter(Path.is_file, files))), Roles.built_in()
    is_overlaid = any(map(composed["choices"].get, OVERLAYS))  # A value may then be an overlay's.
    for name, value in composed["trainer"].items():
        is_set_by_option = value != defaults.get(name) and not is_overlaid
        if is_set_by_option or roles.has(f"trainer.{name}", Role.HARDWARE):
            config["trainer"][name] = value


def _apply_value(key: str, config: Config, composed: Config) -> list[str]:
    old, new = lookup(config, key), lookup(composed, key)
    if isinstance(old, dict) and isinstance(new, dict):
        raise UsageError(f"With ckpt_path, type each value of {key} by itself: {key}.NAME=VALUE")
    if any(part.isdigit() for part in key.split(".")[1:]):
        raise UsageError(f"With ckpt_path, type the whole list instead of {key}.")
    if key.endswith(".lr") and old is not None:
        # conf/ ties OneCycle's peak to its optimizer's rate, and a stored config has lost the tie.
        peak = key.replace("optimizer", "scheduler").removesuffix("lr") + "max_lr"
        if lookup(config, peak) == old:
            assign(config, peak, new)
    assign(config, key, new)
    return [key]
