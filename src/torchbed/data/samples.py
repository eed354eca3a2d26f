"""The parts of a labelled sample or batch."""

from collections.abc import Mapping
from typing import Any

UNLABELLED = -100  # a target that doesn't count, as in torch's losses
LABEL_KEYS = ("label", "labels", "target", "targets", "y")


def inputs_and_labels(batch: Any) -> tuple[Any, Any]:
    """The first two entries of a tuple; of a dict or dataclass, the main array and the label."""
    if isinstance(batch, tuple | list):
        return batch[0], batch[1] if len(batch) > 1 else None
    if not isinstance(batch, Mapping) and not hasattr(batch, "__dataclass_fields__"):
        return batch, None
    names = batch if isinstance(batch, Mapping) else batch.__dataclass_fields__
    fields = {n: batch[n] if isinstance(batch, Mapping) else getattr(batch, n) for n in names}
    label = next((fields.pop(key) for key in LABEL_KEYS if key in fields), None)
    arrays = [value for value in fields.values() if hasattr(value, "shape")]
    return max(arrays, key=lambda array: len(array.shape), default=None), label
