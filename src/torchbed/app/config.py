"""From Hydra's config to plain values, which is all that the rest of the app handles."""

import os
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchbed.utils.errors import UsageError
from torchbed.utils.nested import assign, flatten, lookup

Config = dict[str, Any]

GRAPH = ("model", "data", "trainer", "callbacks", "logger")
INPUT_PATHS = ("ckpt_path", "weights_path", "input", "data.path", "data.root")


def resolve(composed: DictConfig, hydra: DictConfig) -> Config:
    """The resolved values, with absolute paths and the chosen options under `choices`."""
    config: Config = {}
    try:
        for key in [key for key in composed if key != "hydra"]:
            node = composed[key]
            is_tree = OmegaConf.is_config(node)
            config[str(key)] = OmegaConf.to_container(node, resolve=True) if is_tree else node
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    for key in (*INPUT_PATHS, "paths.data_dir", "paths.log_dir"):
        if (path := lookup(config, key)) not in (None, "", "???"):
            assign(config, key, absolute(path, hydra.runtime.cwd))
    weights = lookup(config, "model.net.weights")
    if isinstance(weights, str) and os.path.isfile(path := absolute(weights, hydra.runtime.cwd)):
        assign(config, "model.net.weights", path)
    chosen = hydra.runtime.choices.items()
    config["choices"] = {g: option for g, option in chosen if option and not g.startswith("hydra")}
    return config


def absolute(path: object, start: str) -> str:
    return os.path.normpath(os.path.join(start, os.path.expanduser(str(path))))


def variables(composed: DictConfig) -> set[str]:
    """The keys that interpolations read. Such a key needs no other use to be legitimate."""
    return set(re.findall(r"\$\{([\w.]+)\}", str(OmegaConf.to_container(composed))))


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each key that differs. A moved data folder is no difference."""
    before, after = flatten(old), flatten(new)
    moved = [lookup(config, "paths.data_dir") for config in (old, new)]
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key) and rebase(before.get(key), *moved) != after.get(key)
    }


def rebase(value: Any, old: str | None, new: str | None) -> Any:
    """A path below `old` as the same path below `new`. Other values stay."""
    if old and new and isinstance(value, str) and (value + os.sep).startswith(old + os.sep):
        return new + value.removeprefix(old)
    return value
