"""Applies what was typed to a stored config, which Hydra can't compose again."""

import copy

from omegaconf import DictConfig

from torchbed.app.config.overrides import key_of
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import GROUPS, Config, typed_overrides
from torchbed.app.config.yaml_source import OVERLAYS, read_as_composed
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import assign, lookup
from torchbed.utils.roles import Role


def apply_typed(config: Config, composed: Config, hydra: DictConfig) -> list[str]:
    """Copies the typed keys from `composed`, and returns those that it replaced as a whole."""
    replaced, typed = [], typed_overrides(hydra)
    for key in sorted(map(key_of, typed), key=lambda key: key.count(".")):  # groups come first
        if key == "trainer":
            _apply_trainer(config, composed, read_as_composed("trainer/default.yaml", hydra))
        if key in (*GROUPS, "paths", *OVERLAYS) or "/" in key:
            replaced += _apply_group(key, config, composed)
        else:
            _apply_value(key, config, composed)
            replaced.append(key)
    return replaced


def _apply_group(group: str, config: Config, composed: Config) -> list[str]:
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
    elif group in ("callbacks", "logger"):  # those that stay keep their settings
        earlier, chosen = config.get(group) or {}, composed.get(group) or {}
        config[group] = {name: earlier.get(name) or node for name, node in chosen.items()}
        return [f"{group}.{name}" for name in chosen if not earlier.get(name)]
    elif group != "trainer" and not is_same:
        key = group.replace("/", ".")
        assign(config, key, copy.deepcopy(lookup(composed, key)))
        return [key]
    return []


def _apply_trainer(config: Config, composed: Config, defaults: Config) -> None:
    """A trainer option chooses hardware. Its defaults must not reset the run's limits."""
    roles = Roles.built_in()
    is_overlaid = any(map(composed["choices"].get, OVERLAYS))  # values may then be an overlay's
    for name, value in composed["trainer"].items():
        is_set_by_option = value != defaults.get(name) and not is_overlaid
        if is_set_by_option or roles.has(f"trainer.{name}", Role.HARDWARE):
            config["trainer"][name] = value


def _apply_value(key: str, config: Config, composed: Config) -> None:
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
