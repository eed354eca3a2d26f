"""From Hydra's config to plain values, which is all that the rest of the app handles."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchbed.app.config.habits import advice_for_error
from torchbed.app.config.masking import mask_secrets
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import check_bounds
from torchbed.utils.nested import assign, lookup

Config = dict[str, Any]

GROUPS = ("model", "data", "trainer", "callbacks", "logger")
FOLDERS = ("paths.data_dir", "paths.log_dir")


def resolve(composed: DictConfig, hydra: DictConfig) -> Config:
    """The resolved values, with the chosen options under `choices`."""
    config: Config = {}
    try:
        for key in [key for key in composed if key != "hydra"]:
            node = composed[key]
            is_tree = OmegaConf.is_config(node)
            config[str(key)] = OmegaConf.to_container(node, resolve=True) if is_tree else node
    except OmegaConfBaseException as error:
        problem = advice_for_error(error) or str(error).splitlines()[0]
        raise UsageError(f"{error.full_key}: {problem}") from error
    if "_target_" not in config:
        raise UsageError("The config has no _target_. Keep the one in conf/train.yaml.")
    check_bounds(config, "The config")
    mask_secrets(config, OmegaConf.to_container(composed))
    for key in FOLDERS:
        if (path := lookup(config, key)) not in (None, "", "???"):
            assign(config, key, absolute(path, hydra.runtime.cwd))
    chosen = hydra.runtime.choices.items()
    unchosen = ("hydra", "data/by_model")  # that one follows from the model
    config["choices"] = {g: option for g, option in chosen if option and not g.startswith(unchosen)}
    return config


def typed_overrides(hydra: DictConfig, part: str = "task") -> list[str]:
    """As they were typed. Iterating over Hydra's list would resolve their interpolations."""
    return [str(each) for each in OmegaConf.to_container(hydra.overrides[part]) or ()]


def normalised(value: Any, is_float: bool) -> Any:
    """Gives values that mean the same one `repr`. 1 and 1.0 differ, unless the key `is_float`."""
    if isinstance(value, list | tuple):
        return [normalised(each, is_float) for each in value]
    if isinstance(value, dict):
        return {name: normalised(value[name], is_float) for name in sorted(value, key=str)}
    is_whole = type(value) is int and abs(value) < sys.float_info.max
    return float(value) if is_whole and (is_float or value == 0) else value


def is_evaluation(config: Mapping[Any, Any]) -> bool:
    return bool(config.get("mode"))


def absolute(path: object, start: str = "") -> str:
    """Relative to `start`, by default the working directory."""
    return os.path.abspath(os.path.join(start, os.path.expanduser(str(path))))


def variables(composed: DictConfig) -> set[str]:
    """The keys that interpolations read. Such a key needs no other use to be legitimate."""
    return set(re.findall(r"\$\{([\w.-]+)\}", str(OmegaConf.to_container(composed))))
