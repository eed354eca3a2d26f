"""Finds mistakes in a config from the signatures and type hints of what it names."""

from collections.abc import Collection
from inspect import Parameter

from torchbed import extras
from torchbed.app import paths
from torchbed.app.compose import FOLDERS, GROUPS
from torchbed.app.graph import arguments_of, graph_of, root_arguments, unknown_key
from torchbed.app.masking import revealed
from torchbed.app.targets import TRAINER, signature_of
from torchbed.app.yaml_source import read_yaml
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import check_value
from torchbed.utils.nested import Config, flatten, is_below, join_key, lookup, nodes
from torchbed.utils.settings import Settings


def check_without_torch(config: Config, variables: Collection[str]) -> None:
    """`variables` are the keys that may stand at the root although no class takes them."""
    for key, value in flatten(config).items():
        if value == "???":
            raise UsageError(f"{key} has no value. Add {key}=...")
    _check_root_keys(config, variables)
    check_arguments("", config["_target_"], root_arguments(config))
    for key, value in flatten(revealed(graph_of(config))).items():
        if "${" in str(value):
            raise UsageError(
                f"{key} holds an escaped ${{, which Hydra would take for an interpolation when it "
                "builds the object. Use another placeholder, such as {x} or $x."
            )
    if lookup(config, "trainer._target_") == TRAINER:
        check_arguments("trainer", TRAINER, config["trainer"])
        Settings(**arguments_of(config["trainer"]))
    for group in ("callbacks", "logger"):
        for name, node in (config.get(group) or {}).items():
            if node is not None and lookup(node, "_target_") is None:
                advice = suggest(name, [other for other in config[group] if other != name])
                raise UsageError(
                    f"{group}.{name} has no _target_. {advice} To add one: {group}=[default,NAME]"
                )


def check_targets(graph: Config) -> None:
    """Imports each target, holds its arguments against its signature, and looks for its inputs."""
    for key, node in nodes({group: graph.get(group) for group in GROUPS}):
        if "_target_" in node:
            check_arguments(key, node["_target_"], node)
    paths.check_inputs(graph)


def check_arguments(parent: str, target: str, node: Config) -> None:
    parameters, takes_others, _ = signature_of(join_key(parent, "_target_"), target)
    for name, value in arguments_of(node).items():
        if name in parameters:
            hint, default = parameters[name].annotation, parameters[name].default
            if hint is Parameter.empty and type(default) in (int, float) and isinstance(value, str):
                hint = float | list  # Without a hint, at least no word stands for a number.
            if not (value is None and default is None):
                check_value(join_key(parent, name), value, hint)
        elif not takes_others:
            known = [join_key(parent, each) for each in parameters]
            raise unknown_key(join_key(parent, name), value, known)
    if node.get("_partial_") or "_args_" in node:
        return  # The other arguments come later, or by position.
    for name, parameter in parameters.items():
        if parameter.default is Parameter.empty and name not in node:
            if parent.endswith("_fn"):
                raise UsageError(f"{parent} is to be called later. Add {parent}._partial_=true")
            key = join_key(parent, name)
            raise UsageError(f"{key} is missing. Add +{key}=...")


def _check_root_keys(config: Config, variables: Collection[str]) -> None:
    parameters = signature_of("_target_", config["_target_"]).parameters
    known = [*parameters, "_target_", "choices", *FOLDERS]
    for key in [*config, *(f"paths.{name}" for name in config.get("paths") or ())]:
        if key not in known and not any(is_below(name, [str(key)]) for name in variables):
            for path in [x for folder in extras.conf_folders() for x in folder.glob("mode/*.yaml")]:
                if key != "mode" and key in read_yaml(path):
                    raise UsageError(f"{key} goes with eval.py mode={path.stem}.")
            others = [name for name in flatten(config) if not is_below(name, [str(key)])]
            raise unknown_key(str(key), lookup(config, str(key)), [*known, *others])
