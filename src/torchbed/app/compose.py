"""From a command line to a config of plain values, which is all that the later steps handle."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    ConfigTypeError,
    OmegaConfBaseException,
)

from torchbed import extras
from torchbed.app import habits, overrides
from torchbed.app.masking import mask_secrets
from torchbed.app.overrides import key_of
from torchbed.utils.errors import UsageError, missing_packages, suggest, suggest_key
from torchbed.utils.limits import check_bounds
from torchbed.utils.nested import Config, assign, flatten, is_below, lookup

GROUPS = ("model", "data", "trainer", "callbacks", "logger")
FOLDERS = ("paths.data_dir", "paths.log_dir")


def compose(
    loader: ConfigLoader, name: str, typed: Sequence[str], sweep: bool = False
) -> DictConfig:
    """Has Hydra compose `conf/NAME.yaml` with overrides that have passed `overrides.prepare`."""
    swept = [each for each in typed if overrides.parse(each).is_sweep_override()]
    mode = RunMode.MULTIRUN if sweep or swept else RunMode.RUN
    with short_errors(loader, name, typed):
        try:
            composed = loader.load_configuration(
                name, list(typed), mode, validate_sweep_overrides=False
            )
        except (TypeError, ValueError) as error:  # Hydra lets some through.
            if isinstance(error, OmegaConfBaseException):
                raise
            raise UsageError(
                f"{' '.join(typed)} can't be applied: {error}. To change a list, type all of it."
            ) from error
    if swept and not (sweep or composed.hydra.mode == RunMode.MULTIRUN):
        raise UsageError(
            f"{swept[0]} has several values. Write a list as [a,b], put text with a comma in "
            """quotes, as in "key='a,b'", or sweep with train.py -m."""
        )
    for key in sorted(habits.INSTEAD.keys() & variables(composed)):
        if lookup(OmegaConf.to_container(composed), key) is None:
            raise UsageError(f"In the config, there is no ${{{key}}}. {habits.INSTEAD[key]}")
    return composed


def resolve(composed: DictConfig, hydra: DictConfig) -> Config:
    """Returns the resolved values with secrets masked, and the chosen options under `choices`."""
    config: Config = {}
    try:
        for key in [key for key in composed if key != "hydra"]:
            node = composed[key]
            is_tree = OmegaConf.is_config(node)
            config[str(key)] = OmegaConf.to_container(node, resolve=True) if is_tree else node
    except OmegaConfBaseException as error:
        raise UsageError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    if "_target_" not in config:
        raise UsageError("The config has no _target_. Keep the one in conf/train.yaml.")
    check_bounds(config, "The config")
    mask_secrets(config, OmegaConf.to_container(composed))
    for key in FOLDERS:
        if (path := lookup(config, key)) not in (None, "", "???"):
            assign(config, key, absolute(path, hydra.runtime.cwd))
    chosen = hydra.runtime.choices.items()
    left_out = ("hydra", "data/by_model")  # No user chooses `by_model`: the model does.
    config["choices"] = {g: option for g, option in chosen if option and not g.startswith(left_out)}
    return config


def typed_overrides(hydra: DictConfig, part: str = "task") -> list[str]:
    """Returns them as they were typed. Iterating over Hydra's list would resolve them."""
    return [str(each) for each in OmegaConf.to_container(hydra.overrides[part]) or ()]


def variables(composed: DictConfig) -> set[str]:
    """Returns the keys that interpolations read. No class has to take these."""
    return set(re.findall(r"\$\{([\w.-]+)\}", str(OmegaConf.to_container(composed))))


def absolute(path: object, start: str = "") -> str:
    """`start` is by default the working directory."""
    return os.path.abspath(os.path.join(start, os.path.expanduser(str(path))))


@contextmanager
def short_errors(loader: ConfigLoader, name: str, typed: Sequence[str]) -> Iterator[None]:
    """Turns Hydra's complaints about a config or a command line into short errors."""
    try:
        yield
    except MissingConfigException as error:
        raise _missing_option(error, loader) from error
    except (HydraException, OmegaConfBaseException) as error:
        if override := _with_unknown_key(error, loader, name, typed):
            extras.refuse_deleted(override)  # Its whole group may be gone.
            key = key_of(override)
            advice = habits.INSTEAD.get(key) or suggest_key(key, _keys(loader, name, typed))
            raise UsageError(f"{override}: there is no key {key}. {advice}".strip()) from error
        lines = [*str(error).splitlines()[:3], *str(error.__cause__ or "").splitlines()[:1]]
        if isinstance(error.__context__, ConfigTypeError):
            lines[1:] = [
                "A list can't replace a dict, nor a dict a list. Take the earlier one away, as "
                "data/transform=none does, or in a file's defaults "
                "`override /data/transform: none`."
            ]
        raise UsageError("\n".join(lines)) from error


def _missing_option(error: MissingConfigException, loader: ConfigLoader) -> UsageError:
    group, _, option = (error.missing_cfg_file or "").rpartition("/")
    extras.refuse_deleted(f"{group}={option}")
    if launcher := re.search("joblib|submitit", option):
        return missing_packages(launcher[0])
    if not group:
        return UsageError(str(error).partition("\n")[0])
    advice = suggest(option, error.options or loader.get_group_options(group))
    return UsageError(f"{group}={option} is not an option. {advice}")


def _with_unknown_key(
    error: Exception, loader: ConfigLoader, name: str, typed: Sequence[str]
) -> str | None:
    """Finds the override that sets or deletes a key which the config doesn't have."""
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        settings = [each for each in typed if not each.startswith("+")]
        return next((x for x in settings if is_below(key_of(x), [str(cause.full_key)])), None)
    deletions = [each for each in typed if each.startswith("~")]
    known = _keys(loader, name, typed) if deletions and not cause else []
    unknown = (each for each in deletions if not any(is_below(k, [key_of(each)]) for k in known))
    return next(unknown, None) if known else None


def _keys(loader: ConfigLoader, name: str, typed: Sequence[str]) -> list[str]:
    """Returns the groups and keys that the config has with the typed options."""
    # Of a sweep over a group, its first option stands for all.
    choices = [
        re.sub(r"^([^[]*?),.*", r"\1", each)
        for each in typed
        if overrides.options_of(key_of(each), loader)
    ]
    try:
        config: Any = loader.load_configuration(name, choices, RunMode.MULTIRUN)
    except HydraException:
        return []
    plain: Any = OmegaConf.to_container(config)
    return [*config.hydra.runtime.choices, *flatten(plain)]
