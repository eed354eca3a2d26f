"""A run's data class, which says how new inputs are preprocessed without any data being built."""

import inspect
import logging
from typing import Any

from torchbed.app.config.build import build
from torchbed.app.config.signatures import locate
from torchbed.app.config.values import Config
from torchbed.data.images import ImageData
from torchbed.engine import Data, Spec

log = logging.getLogger(__name__)

_RELEASED_IMAGE_SPEC = {"input_shape", "mean", "std", "classes", "num_classes", "all_labelled"}


def data_class(config: Config, spec: Spec) -> type[Data]:
    target = locate("data._target_", config["data"]["_target_"])
    kind = target if isinstance(target, type) and issubclass(target, Data) else Data
    own = [base for base in kind.__mro__ if base is not Data]
    says_how = any(vars(base).keys() & {"preprocessor", "read_inputs"} for base in own)
    # Copies of the first release's image sets can't say it, but they all have this spec.
    if not says_how and spec.keys() >= _RELEASED_IMAGE_SPEC and len(spec["input_shape"]) == 3:
        log.warning(
            "%s has the spec of the built-in image sets, so it is taken to preprocess as they do. "
            "To say otherwise, give it preprocessor and read_inputs methods.",
            target.__name__,
        )
        return ImageData
    return kind


def call_with_keys(method: Any, config: Config, *arguments: Any) -> Any:
    """Calls a class method of the data. Its further parameters get the keys of their names."""
    further = list(inspect.signature(method).parameters.values())[len(arguments) :]
    keys = {
        each.name: config["data"].get(each.name)
        for each in further
        if each.name in config["data"] or each.default is ...  # it wants to hear of a null too
    }
    return method(*arguments, **build({"data": keys})["data"])
