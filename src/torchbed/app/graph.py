"""The graph is the part of a config from which objects are built. This file builds them."""

import copy
from collections.abc import Iterator
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchbed.app.habits import INSTEAD
from torchbed.app.hydra_compat import failed_key
from torchbed.app.targets import signature_of
from torchbed.utils.calls import blame_arguments
from torchbed.utils.errors import UsageError, is_typo, suggest_key
from torchbed.utils.nested import Config, flatten, nodes
from torchbed.utils.text import show

_HYDRA_KEYS = {"_target_", "_partial_", "_recursive_", "_convert_", "_args_"}
_FREE_TEXT = {"name": "", "tags": []}  # Hydra would search the real ones for interpolations.


def graph_of(config: Config) -> Config:
    """Returns a copy of all that may reach `instantiate`: the root target and its arguments."""
    return copy.deepcopy({"_target_": config["_target_"], **root_arguments(config), **_FREE_TEXT})


def root_arguments(config: Config) -> Config:
    """Leaves out the records of a run, such as `choices`, and variables for interpolations."""
    parameters = signature_of("_target_", config["_target_"]).parameters
    return {key: value for key, value in config.items() if key in parameters}


def graph_nodes(config: Config) -> Iterator[tuple[str, Config]]:
    """Yields the root and each dict of the graph under its key. They are not copies."""
    yield "", config
    for key, value in root_arguments(config).items():
        if key not in _FREE_TEXT:
            yield from nodes(value, key)


def arguments_of(node: Config) -> Config:
    return {name: value for name, value in node.items() if name not in _HYDRA_KEYS}


def build(graph: Config) -> Any:
    """Calls `instantiate` once. A constructor's complaint about a value becomes a short error."""
    try:
        return instantiate(graph, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
    if (key := failed_key(cause)) and "_target_" in (node := dict(nodes(graph)).get(key, {})):
        if isinstance(cause, TypeError):  # With `**keywords`, no signature could rule out a typo.
            known = signature_of(key, node["_target_"]).parameters
            for name in arguments_of(node).keys() - known:
                if any(is_typo(str(name), each) for each in known):
                    raise unknown_key(f"{key}.{name}", node[name], [f"{key}.{x}" for x in known])
        blame_arguments(cause, key, arguments_of(node))
    raise cause


def unknown_key(key: str, value: Any, known: list[str]) -> UsageError:
    whole, value = next(iter(flatten({key: value}).items()), (key, value))
    advice = INSTEAD.get(whole) or INSTEAD.get(key) or suggest_key(key, known)
    return UsageError(f"{whole}={show(value)}: there is no such key. {advice}")
