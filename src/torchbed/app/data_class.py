"""A run's data class, which says how new inputs are preprocessed without any data being built."""

import inspect
from typing import Any

from torchbed.app.graph import build
from torchbed.app.targets import locate
from torchbed.engine import Data
from torchbed.utils.nested import Config


def data_class(config: Config) -> type[Data]:
    target = locate("data._target_", config["data"]["_target_"])
    return target if isinstance(target, type) and issubclass(target, Data) else Data


def call_with_keys(method: Any, config: Config, *arguments: Any) -> Any:
    """Calls a class method of the data. Its further parameters get the keys of their names."""
    further = list(inspect.signature(method).parameters.values())[len(arguments) :]
    keys = {
        each.name: config["data"].get(each.name)
        for each in further
        if each.name in config["data"] or each.default is ...  # it wants to hear of a null too
    }
    return method(*arguments, **build({"data": keys})["data"])
