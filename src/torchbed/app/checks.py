"""Finds mistakes in a config from the signatures and type hints of what it names."""

import os
from collections.abc import Collection
from inspect import Parameter
from typing import Any

from torchbed.app.config import GRAPH, INPUT_PATHS, Config
from torchbed.app.signatures import locate, parameters_of
from torchbed.utils.errors import UsageError, nearest, suggest, suggest_key
from torchbed.utils.hints import check_value
from torchbed.utils.nested import flatten, lookup, nodes
from torchbed.utils.settings import Settings
from torchbed.utils.text import show

HYDRA_KEYS = {"_target_", "_partial_", "_recursive_", "_convert_", "_args_"}


def check_quickly(config: Config, variables: Collection[str]) -> None:
    """What can be known without torch."""
    for key, value in flatten(config).items():
        if value == "???":
            raise UsageError(f"{key} has no value. Add {key}=...")
    known = [*parameters_of(locate("_target_", config["_target_"]))[0], "_target_", "choices"]
    known += ["paths.data_dir", "paths.log_dir"]
    for key in [*config, *(f"paths.{name}" for name in config.get("paths") or ())]:
        if key not in known and not any(f"{name}.".startswith(f"{key}.") for name in variables):
            others = [name for name in flatten(config) if not f"{name}.".startswith(f"{key}.")]
            _refuse_key(key, lookup(config, key), [*known, *others])
    check_arguments("", locate("_target_", config["_target_"]), root_arguments(config))
    if lookup(config, "trainer._target_") == "torchbed.engine.Trainer":
        check_arguments("trainer", Settings, config["trainer"])
        Settings(**{key: x for key, x in config["trainer"].items() if key not in HYDRA_KEYS})
    for group in ("callbacks", "logger"):
        for name, node in (config.get(group) or {}).items():
            if node is not None and "_target_" not in (node if isinstance(node, dict) else ()):
                others = [other for other in config[group] if other != name]
                raise UsageError(
                    f"{group}.{name} has no _target_. {suggest(name, others)} "
                    f"To add one: {group}=[default,NAME]"
                )
    # Not data.root of a set that is downloaded, nor any data that this job doesn't read.
    reads_data = "download" not in config["data"] and not config.get("input")
    for key in INPUT_PATHS if reads_data and config.get("mode") != "export" else INPUT_PATHS[:3]:
        used = key not in ("ckpt_path", "weights_path") or not config["ckpt_path"]
        if used and (path := lookup(config, key)) and not os.path.exists(path):
            raise missing_path(key, path)


def missing_path(key: str, path: str) -> UsageError:
    parent, name = os.path.split(path)
    near = os.path.isdir(parent) and nearest(name, os.listdir(parent))
    return UsageError(f"{key}={path} does not exist." + (f" Did you mean {near}?" if near else ""))


def check_targets(config: Config) -> None:
    """Imports each target, and holds its arguments against its signature."""
    for key, node in nodes({group: config.get(group) for group in GRAPH}):
        if "_target_" in node:
            check_arguments(key, locate(f"{key}._target_", node["_target_"]), node)


def root_arguments(config: Config) -> Config:
    parameters, _ = parameters_of(locate("_target_", config["_target_"]))
    return {key: value for key, value in config.items() if key in parameters}


def built_from(config: Config) -> Config:
    """All that may reach `instantiate`. Free text doesn't: it would be read as interpolations."""
    return {"_target_": config["_target_"], **root_arguments(config), "name": "", "tags": []}


def check_arguments(key: str, target: Any, node: Config) -> None:
    parameters, takes_any = parameters_of(target)
    prefix = f"{key}." if key else ""
    for name, value in node.items():
        if name in parameters:
            hint, default = parameters[name].annotation, parameters[name].default
            if hint is Parameter.empty and type(default) in (int, float) and value is not None:
                hint = float | list if isinstance(value, str) else Any  # no word for a number
            if not (value is None and default is None):
                check_value(prefix + name, value, hint)
        elif name not in HYDRA_KEYS and not takes_any:
            _refuse_key(prefix + str(name), value, [prefix + other for other in parameters])
    for name, parameter in parameters.items():
        given = name in node or node.get("_partial_") or "_args_" in node
        if parameter.default is Parameter.empty and not given:
            raise UsageError(f"{prefix}{name} is missing. Add +{prefix}{name}=...")


def _refuse_key(key: str, value: Any, known: list[str]) -> None:
    if isinstance(value, dict) and (inner := flatten(value, f"{key}.")):
        key, value = next(iter(inner.items()))
    raise UsageError(f"{key}={show(value)}: there is no such key. {suggest_key(key, known)}")
