"""A run's config as an experiment file, short enough that typed options still act on it."""

from collections.abc import Collection
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf

from torchbed.app.config import GRAPH, Config, resolve
from torchbed.utils.nested import flatten

_KEYS = (*GRAPH, "seed", "weights_path", "optimized_metric")


def as_experiment(config: Config, loader: ConfigLoader, config_name: str) -> str:
    """The run's group options, and the values in which it differs from them."""
    groups = {g: option for g, option in config["choices"].items() if g.startswith(GRAPH)}
    typed = [f"{group}={option}" for group, option in groups.items()]
    base = loader.load_configuration(config_name, typed, RunMode.RUN)
    OmegaConf.set_struct(base, False)
    raw: Any = OmegaConf.to_container(base)
    ties = {key for key, value in flatten(raw).items() if "${" in str(value)}
    wanted, values = {key: config[key] for key in _KEYS}, OmegaConf.create()
    for skipped in (ties, ()):  # a tied value stays tied, if following its source gets it right
        merged: Any = OmegaConf.merge(base, values)
        present = resolve(merged, base.hydra)
        values.merge_with(_difference({key: present[key] for key in _KEYS}, wanted, skipped))
    defaults = [{f"override /{group}": option} for group, option in groups.items()]
    head = yaml.safe_dump({"defaults": defaults}, allow_unicode=True)
    return f"# @package _global_\n{head}{OmegaConf.to_yaml(values) if values else ''}"


def _difference(old: Config, new: Config, skipped: Collection[str], prefix: str = "") -> Config:
    found: Config = {}
    for name in old | new:
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            if inner := _difference(before, after, skipped, f"{prefix}{name}."):
                found[name] = inner
        # By their text: as a limit, 1 is not 1.0.
        elif (name not in old or repr(before) != repr(after)) and prefix + name not in skipped:
            found[name] = after
    return found
