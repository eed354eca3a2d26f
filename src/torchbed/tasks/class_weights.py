"""The weight of each class in a loss."""

import logging
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from torchbed.engine import Fixed, Spec, UsageError
from torchbed.utils.errors import suggest
from torchbed.utils.hints import Amount, check_value
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

ClassWeights = Annotated[
    Literal["balanced"] | Sequence[Amount] | dict[Any, Amount] | None,
    Fixed("the training loss would mean something else"),
]


def weight_of_each_class(given: Any, spec: Spec) -> Tensor:
    """From "balanced", from a list in the classes' order, or from a dict in which the rest is 1."""
    names = spec.get("classes") or [str(n) for n in range(spec.get("num_classes") or 0)]
    if given == "balanced":
        weights = _balanced(spec)
    elif isinstance(given, dict):
        by_name = {str(name): weight for name, weight in given.items()}
        for name in by_name.keys() - set(names):
            advice = printable(suggest(name, names))
            raise UsageError(f"model.class_weights: there is no class {printable(name)}. {advice}")
        weights = [by_name.get(name, 1.0) for name in names]
    else:
        weights = given
    check_value("model.class_weights", weights, Sequence[Amount])
    if names and len(weights) != len(names):
        raise UsageError(
            f"model.class_weights has {len(weights)} entries, but there are {len(names)} classes "
            f"({printable(list_some(names, 6))}). Give one for each, or balanced."
        )
    shown = [f"{name} {weight:.3g}" for name, weight in zip(names, weights, strict=False)]
    log.info("Class weights: %s", printable(list_some(shown, 10)))
    return torch.tensor(weights, dtype=torch.float32)


def _balanced(spec: Spec) -> list[float]:
    """As scikit-learn's: each class with a sample weighs the same in all."""
    if "class_counts" not in spec:
        raise UsageError(
            "model.class_weights=balanced needs class_counts in the data's spec. Add those, or "
            "list the weights: model.class_weights=[1,5]"
        )
    present = [count for count in spec["class_counts"] if count]
    return [sum(present) / (len(present) * count) if count else 0 for count in spec["class_counts"]]
