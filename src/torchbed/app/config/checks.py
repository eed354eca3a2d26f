"""Finds mistakes in a config from the signatures and type hints of what it names."""

from collections.abc import Collection
from inspect import Parameter
from typing import Any, NoReturn

from torchbed.app.config import paths
from torchbed.app.config.graph import root_arguments
from torchbed.app.config.habits import advice_for_key
from torchbed.app.config.signatures import TRAINER, locate, parameters_of
from torchbed.app.config.values import FOLDERS, GROUPS, Config
from torchbed.app.config.yaml_source import options_of, read_yaml
from torchbed.utils.errors import UsageError, suggest, suggest_key
from torchbed.utils.hints import check_value
from torchbed.utils.nested import flatten, is_below, join_key, lookup, nodes
from torchbed.utils.settings import Settings
from torchbed.utils.text import show

_HYDRA_KEYS = {"_target_", "_partial_", "_recursive_", "_convert_", "_args_"}


def check_quickly(config: Config, variables: Collection[str]) -> None:
    """What can be known without torch."""
    for key, value in flatten(config).items():
        if value == "???":
            raise UsageError(f"{key} has no value. Add {key}=...")
    root = locate("_target_", config["_target_"])
    _check_root_keys(config, [*parameters_of(root)[0], "_target_", "choices", *FOLDERS], variables)
    check_arguments("", root, root_arguments(config))
    if lookup(config, "trainer._target_") == TRAINER:
        check_arguments("trainer", Settings, config["trainer"])
        Settings(**arguments_of(config["trainer"]))
    for group in ("callbacks", "logger"):
        _check_plug_ins(group, config.get(group) or {})


def check_targets(graph: Config) -> None:
    """Imports each target, holds its arguments against its signature, and looks for its inputs."""
    for key, node in nodes({group: graph.get(group) for group in GROUPS}):
        if "_target_" in node:
            check_arguments(key, locate(f"{key}._target_", node["_target_"]), node)
    paths.check_inputs(graph)


def arguments_of(node: Config) -> Config:
    return {name: value for name, value in node.items() if name not in _HYDRA_KEYS}


def check_arguments(key: str, target: Any, node: Config) -> None:
    parameters, takes_others = parameters_of(target)
    for name, value in arguments_of(node).items():
        if name in parameters:
            _check_argument(join_key(key, name), value, parameters[name])
        elif not takes_others:
            _refuse_key(join_key(key, name), value, [join_key(key, each) for each in parameters])
    if node.get("_partial_") or "_args_" in node:
        return  # the other arguments come later, or by position
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in node:
            if key.endswith("_fn"):
                raise UsageError(f"{key} is to be called later. Add {key}._partial_=true")
            raise UsageError(f"{join_key(key, name)} is missing. Add +{join_key(key, name)}=...")


def blame_unknown_key(error: BaseException, key: str, node: Config) -> None:
    """For a target with `**keywords`, whose signature could not rule out a misspelt key."""
    if isinstance(error, TypeError) and "_target_" in node:
        parameters, _ = parameters_of(locate(key, node["_target_"]))
        for name, value in arguments_of(node).items():
            if name not in parameters and f"keyword argument {name!r}" in str(error):
                _refuse_key(join_key(key, name), value, [join_key(key, x) for x in parameters])


def _check_argument(key: str, value: Any, parameter: Parameter) -> None:
    hint, default = parameter.annotation, parameter.default
    if hint is Parameter.empty and type(default) in (int, float) and isinstance(value, str):
        hint = float | list  # without a hint, at least no word stands for a number
    if not (value is None and default is None):
        check_value(key, value, hint)


def _check_root_keys(config: Config, known: list[str], variables: Collection[str]) -> None:
    for key in [*config, *(f"paths.{name}" for name in config.get("paths") or ())]:
        if key not in known and not any(is_below(name, [str(key)]) for name in variables):
            for mode, path in options_of("mode").items():
                if key != "mode" and key in read_yaml(path)[1]:
                    raise UsageError(f"{key} goes with eval.py mode={mode}.")
            others = [name for name in flatten(config) if not is_below(name, [str(key)])]
            _refuse_key(key, lookup(config, key), [*known, *others])


def _check_plug_ins(group: str, plug_ins: Config) -> None:
    for name, node in plug_ins.items():
        if node is not None and not (isinstance(node, dict) and "_target_" in node):
            others = [other for other in plug_ins if other != name]
            raise UsageError(
                f"{group}.{name} has no _target_. {suggest(name, others)} "
                f"To add one: {group}=[default,NAME]"
            )


def _refuse_key(key: str, value: Any, known: list[str]) -> NoReturn:
    if isinstance(value, dict) and (inner := flatten(value, f"{key}.")):
        key, value = next(iter(inner.items()))
    advice = advice_for_key(key) or suggest_key(key, known)
    raise UsageError(f"{key}={show(value)}: there is no such key. {advice}")
