"""What a task's step may return."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Mean(NamedTuple):
    """A mean with a denominator of its own: `Mean(loss, tokens)`."""

    value: Tensor | float
    weight: Tensor | float


class Sum(NamedTuple):
    """A value that is added up over batches and ranks, instead of averaged."""

    value: Tensor | float


StepOutput = Tensor | Mean | Sum | Mapping[str, Any] | None
