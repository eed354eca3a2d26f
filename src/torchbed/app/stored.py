"""A run's stored config, with what was typed on top."""

import copy
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchbed.app import yaml_source
from torchbed.app.checks import built_from
from torchbed.app.config import GRAPH, Config, differences, rebase
from torchbed.app.overrides import key_of
from torchbed.app.trust import check_trust
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import assign, flatten, lookup, nodes
from torchbed.utils.runs import checkpoint_path, find_checkpoint, follow_renaming, read_config
from torchbed.utils.text import show

log = logging.getLogger(__name__)

HARDWARE = ("accelerator", "devices", "strategy")
OUTPUT_KEY = re.compile(r"(logger|callbacks)\..*(dir|path|uri|folder|file|entity)$")
_OWN = ("_target_", "paths", "trusted_targets", "mode", "input")  # never taken from a stored config
_SPLIT = re.compile(r"data\.(split_seed|\w+_fraction)")
_FIXED = {
    r"seed|weights_path|model\.net\.weights|trainer\.validate_on_start": "it acts at the start",
    r"model\.optimizer\.amsgrad": "the optimizer's saved state depends on it",
    r"(model(?!\.metrics)|data)\.(.*\.)?_target_": "the saved state belongs to the other class",
    r"data\.(split_seed|\w+_fraction|sequence_length|shuffle)": "it changes the samples' places",
    r"optimized_metric|.*monitor|(callbacks\..*|model\.scheduler)\.mode": "saved scores rest on it",
    r"model\.(?!optimizer|scheduler|metrics)\w+\.(?!.*drop).*": "the weights were trained for it",
    r"trainer\.(limit_val|overfit)_batches": "saved scores rest on it",
    r"callbacks\.freeze\.patterns": "what is frozen stays so until unfreeze_at_epoch",
}


def load(run: Path, prefer: str) -> tuple[Config, Path | None]:
    """The stored config, and the checkpoint unless the run stopped before it had one."""
    unsaved = not any(checkpoint_path(run, "last").parent.glob("*.ckpt"))
    if prefer == "last" and unsaved and (config := read_config(run)) is not None:
        path = None
    else:
        path = find_checkpoint(run, prefer).resolve()
        from torchbed.engine import checkpoint

        config = checkpoint.read(path)["config"]
    if not isinstance(config, dict) or not all(isinstance(config.get(g), dict) for g in GRAPH[:3]):
        raise UsageError(f"{run} has no config, as if from a script. Pass it to Trainer's methods.")
    return follow_renaming(config), path


def overlay(stored: Config, composed: Config, typed: Sequence[str]) -> Config:
    """`composed` holds the typed values, on a default tree that is otherwise of no interest."""
    config = _made_safe(stored, composed, "paths.data_dir" in map(key_of, typed))
    if config.get("mode"):
        _choose_evaluation_hardware(config)
    taken = []
    for key in sorted(map(key_of, typed), key=lambda key: key.count(".")):  # groups come first
        is_group = key in (*GRAPH, "paths", *yaml_source.OVERLAYS) or "/" in key
        taken += _apply_group(key, config, composed) if is_group else [key]
        if not is_group:
            _apply_value(key, config, composed)
    untyped = copy.deepcopy({key: x for key, x in built_from(config).items() if key not in _OWN})
    if config["paths"] != composed["paths"]:
        untyped["paths"] = {"data_dir": config["paths"]["data_dir"]}
    for key in taken:
        if lookup(untyped, key) is not None:
            assign(untyped, key, None)
    check_trust(untyped, config["trusted_targets"])
    _refuse_fixed(stored, config)
    for key in filter(_SPLIT.fullmatch, differences(stored, config)):
        log.warning("With another %s, samples that the run trained on may be scored.", key)
    return config


def _made_safe(stored: Config, composed: Config, data_dir_is_typed: bool) -> Config:
    """Takes no output path, and finds the data on another machine."""
    config = copy.deepcopy(stored)
    config = {**composed, **{key: value for key, value in config.items() if key not in _OWN}}
    if config.get("mode"):
        config.update(callbacks={}, logger={}, name=composed["name"])
    if not re.fullmatch(r"\w[\w .-]*", str(config["name"])):
        config["name"] = composed["name"]
    old, new = lookup(stored, "paths.data_dir"), composed["paths"]["data_dir"]
    moves = data_dir_is_typed or not (isinstance(old, str) and os.path.isdir(old))
    for _, node in nodes(config["data"]):
        node.update({name: rebase(value, old, new) for name, value in node.items() if moves})
        root = os.path.normpath(str(node.get("root")))
        is_own = (root + os.sep).startswith(new + os.sep)
        if not is_own and ("download" in node or ".downloaded." in str(node.get("_target_"))):
            node["download"] = False
    if not moves:
        config["paths"] = {**composed["paths"], "data_dir": old}
    for key in filter(OUTPUT_KEY.match, flatten(config)):
        assign(config, key, None)
    return config


def _choose_evaluation_hardware(config: Config) -> None:
    if config["trainer"].get("accelerator") != "cpu":
        config["trainer"].update(accelerator="auto", devices=1, strategy="ddp")


def _apply_group(group: str, config: Config, composed: Config) -> list[str]:
    """Returns the keys that it replaced."""
    option, key = composed["choices"].get(group), group.replace("/", ".")
    is_same = option is not None and option == config["choices"].get(group)
    config["choices"] = {**config["choices"], **({group: option} if option else {})}
    if group == "trainer":  # its options choose hardware, and must not reset the run's limits
        default = yaml_source.read_yaml(yaml_source.CONF / "trainer/default.yaml")[1]
        is_overlaid = any(map(composed["choices"].get, yaml_source.OVERLAYS))
        values = composed["trainer"].items()
        config["trainer"].update(
            {k: x for k, x in values if k in HARDWARE or (x != default.get(k) and not is_overlaid)}
        )
    elif group in yaml_source.OVERLAYS and option and not is_same:
        raise UsageError(
            f"{group}={option} can't be laid over a stored config. Type the values to change, "
            "or start a new run with weights_path=..."
        )
    elif group in ("callbacks", "logger"):  # those that stay keep their settings
        earlier, chosen = config.get(group) or {}, composed.get(group) or {}
        config[group] = {name: earlier.get(name) or node for name, node in chosen.items()}
        return [f"{group}.{name}" for name in chosen if not earlier.get(name)]
    elif not is_same and group not in yaml_source.OVERLAYS:
        assign(config, key, copy.deepcopy(lookup(composed, key)))
        return [key]
    return []


def _apply_value(key: str, config: Config, composed: Config) -> None:
    value = lookup(composed, key)
    if isinstance(lookup(config, key), dict) and isinstance(value, dict):
        raise UsageError(f"With ckpt_path, type each value of {key} by itself: {key}.NAME=VALUE")
    if re.search(r"\.\d+(\.|$)", key):
        raise UsageError(f"With ckpt_path, type the whole list instead of {key}.")
    # conf/ ties OneCycle's peak to the optimizer's rate, and a stored config has lost the tie.
    peak = lookup(config, "model.scheduler.max_lr")
    if key == "model.optimizer.lr" and peak is not None and peak == lookup(config, key):
        assign(config, "model.scheduler.max_lr", value)
    assign(config, key, value)


def _refuse_fixed(stored: Config, config: Config) -> None:
    fixed: dict[str, Any] = (
        {"seed|weights_path": "a checkpoint has its own"} if config.get("mode") else _FIXED
    )
    for key, (old, new) in differences(stored, config).items():
        owner = key.rpartition(".")[0]
        may_go = not lookup(config, owner) and owner != "callbacks.freeze"
        if key.startswith("callbacks.") and (may_go or not lookup(stored, owner)):
            continue  # a callback may come or go
        for pattern, reason in fixed.items():
            if re.fullmatch(pattern, key):
                raise UsageError(
                    f"{key}={show(new)} can't replace the run's {show(old)}: {reason}. "
                    "Leave it out, or start a new run with weights_path instead of ckpt_path."
                )
