"""A run's config as an experiment file, short enough that typed options still act on it."""

from collections.abc import Collection
from typing import Any

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf

from torchbed.app.compare import with_same_keys
from torchbed.app.compose import GROUPS, resolve
from torchbed.app.masking import as_interpolations, stored_form
from torchbed.app.paths import make_absolute
from torchbed.utils.nested import Config, flatten

_KEYS = (*GROUPS, "seed", "weights_path", "weights_prefix", "optimized_metric")


def as_experiment(
    config: Config, loader: ConfigLoader, config_name: str, left_out: Collection[str] = ()
) -> str:
    """The run's group options, and the values in which it differs from them."""
    groups = {g: option for g, option in config["choices"].items() if g.startswith(GROUPS)}
    typed = [f"{group}={option}" for group, option in groups.items()]
    base = loader.load_configuration(config_name, typed, RunMode.RUN)
    OmegaConf.set_struct(base, False)
    raw: Any = OmegaConf.to_container(base)
    interpolated = {key for key, value in flatten(raw).items() if "${" in str(value)}
    values = OmegaConf.create()
    # Two rounds: an interpolation stays if setting its source gives it the right value.
    for skipped in ({*interpolated, *left_out}, left_out):
        merged: Any = OmegaConf.merge(base, values)
        present = stored_form(resolve(merged, base.hydra))
        make_absolute(present, base.hydra.runtime.cwd)
        wanted, present = (
            {key: each[key] for key in _KEYS if key in each}
            for each in with_same_keys(config, present)
        )
        values.merge_with(_difference(present, wanted, skipped))
    defaults = [{f"override /{group}": option} for group, option in groups.items()]
    head = yaml.safe_dump({"defaults": defaults}, allow_unicode=True)
    body = as_interpolations(OmegaConf.to_yaml(values)) if values else ""
    return f"# @package _global_\n{head}{body}"


def _difference(old: Config, new: Config, skipped: Collection[str], prefix: str = "") -> Config:
    """The values to merge into `old` to get `new`, nested as they are."""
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
