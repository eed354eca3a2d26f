"""The parts of a labelled sample or batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchbed.engine import Spec, UsageError, rng
from torchbed.utils.errors import suggest, warn_once

UNLABELLED = -100  # a target that doesn't count, as in torch's losses
LABEL_KEYS = ("label", "labels", "target", "targets", "y")
TRIED_SAMPLES = 32  # that must have the label that their set lists


def inputs_and_labels(
    batch: Any, spec: Spec | None = None, warn: bool = True, needs_label: bool = False
) -> tuple[Any, Any]:
    """Those that the spec names as `input_keys` and `label_key`. Several inputs come as a dict.

    Without these, the first two entries of a tuple; of a dict or dataclass, the main array and
    the label.
    """
    spec = spec or {}
    is_tuple = isinstance(batch, tuple | list)
    if is_tuple and len(batch) == 2 and "input_keys" not in spec and "label_key" not in spec:
        return batch[0], batch[1]
    if is_tuple:
        fields: dict[Any, Any] = dict(enumerate(batch))
    elif isinstance(batch, Mapping):
        fields = {name: batch[name] for name in batch}
    elif hasattr(batch, "__dataclass_fields__"):
        fields = {name: getattr(batch, name) for name in batch.__dataclass_fields__}
    else:
        return batch, None

    keys, label_key = spec.get("input_keys") or [], spec.get("label_key")
    for key in keys:
        if key not in fields:
            raise UsageError(f"data.input_keys: a sample has no {key}. {suggest(key, fields)}")
    if label_key is not None and label_key not in fields and needs_label:
        advice = suggest(label_key, fields)
        raise UsageError(f"data.label_key: a sample has no {label_key}. {advice}")
    if label_key is None:
        usual: Any = (1,) if is_tuple else LABEL_KEYS
        label_key = next((key for key in usual if key in fields and key not in keys), None)
    label = fields.pop(label_key, None)
    if len(keys) > 1:
        inputs = {key: fields[key] for key in keys}
        return (tuple(fields[key] for key in keys) if is_tuple else inputs), label
    if keys:
        return fields[keys[0]], label

    arrays = [key for key, value in fields.items() if hasattr(value, "shape")]
    main = 0 if is_tuple else max(arrays, key=lambda key: len(fields[key].shape), default=None)
    unused = [str(key) for key in arrays if key != main]
    if unused and warn and not torch.compiler.is_compiling():
        warn_once(
            f"Of each batch, the task uses entry {main} as the input and {label_key} as the label, "
            f"and not {', '.join(unused)}. Name all of the network's inputs in data.input_keys, "
            "or in the spec's input_keys. For another loss, write a task."
        )
    return fields.get(main), label


def class_of_each(dataset: Any, label_of: Callable[[Any], Any]) -> torch.Tensor | None:
    """Each sample's class, or None if the labels are no classes.

    It reads every sample, unless the set lists its labels as `targets`, as torchvision's do.
    """
    size = len(dataset)
    with rng.isolated(0):
        listed = getattr(dataset, "targets", None)
        if listed is not None and len(listed) == size and not _may_relabel(dataset):
            labels = [_as_class(label) for label in listed]
            tried = range(0, size, -(-size // TRIED_SAMPLES))
            if all(labels[n] == _as_class(label_of(dataset[n])) for n in tried):
                return None if None in labels else torch.tensor(labels)
        labels = []
        for index in range(size):
            labels.append(_as_class(label_of(dataset[index])))
            if labels[-1] is None:
                return None
    return torch.tensor(labels)


def _may_relabel(dataset: Any) -> bool:
    return getattr(dataset, "target_transform", None) is not None


def _as_class(label: Any) -> int | None:
    if hasattr(label, "shape") and math.prod(label.shape) == 1:
        label = label.item()
    is_whole = isinstance(label, int) or (isinstance(label, float) and label.is_integer())
    return int(label) if is_whole else None
