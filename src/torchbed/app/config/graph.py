"""The graph: the part of a config from which objects are built."""

import copy
from collections.abc import Iterator

from torchbed.app.config.signatures import locate, parameters_of
from torchbed.app.config.values import Config
from torchbed.utils.nested import nodes

# Hydra would search users' free text for interpolations, so it gets these instead.
_FREE_TEXT = {"name": "", "tags": []}


def graph_of(config: Config) -> Config:
    """A copy of all that may reach `instantiate`: the root target and its arguments."""
    return copy.deepcopy({"_target_": config["_target_"], **root_arguments(config), **_FREE_TEXT})


def root_arguments(config: Config) -> Config:
    """Leaves out the records of a run, such as `choices`, and variables for interpolations."""
    parameters, _ = parameters_of(locate("_target_", config["_target_"]))
    return {key: value for key, value in config.items() if key in parameters}


def graph_nodes(config: Config) -> Iterator[tuple[str, Config]]:
    """The root and each dict of the graph under its key. They are the config's own, not copies."""
    yield "", config
    for key, value in root_arguments(config).items():
        if key not in _FREE_TEXT:
            yield from nodes(value, key)
