"""How many samples a batch holds, whatever its layout."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Shape = tuple[int, ...]


def count_samples(batch: Any, asked: int | None = None) -> tuple[int, bool]:
    """The number, and whether it is a guess that may be wrong.

    `asked` is how many samples went into the collate function, which may have dropped or added
    some. Each field of the batch allows some numbers, and the right one is allowed by all.
    """
    if size := _usual_size(batch, asked):
        return size, False
    if batch is None:
        return 0, False

    options, shapes = _allowed(batch, is_whole_batch=True), _shapes(batch)
    if not options:
        return _without_agreement(batch, asked, shapes)
    # Torch's convention: the first dimension, if all arrays agree on it.
    lengths = {shape[0] for shape in [x for x in shapes if not _is_square(x)] or shapes}
    first = lengths.pop() if len(lengths) == 1 and lengths <= set(options) else None
    found = _given_asked(batch, asked, options, first, shapes) if asked else None
    return found or _by_layout(batch, options, first)


def _given_asked(
    batch: Any, asked: int, options: list[int], first: int | None, shapes: list[Shape]
) -> tuple[int, bool] | None:
    """Most collate functions keep their samples, and the others nearly always drop some."""
    if asked in options and _has_list_of(batch, asked):
        return asked, False
    if type(batch) is list and len(batch) <= 3 and _are_alike(batch) and _is_array(batch[0]):
        # Like [inputs, targets], or a few samples that weren't stacked.
        return (asked, shapes[0][0] < asked) if len(batch) == asked else (options[0], True)
    if asked in options:
        return asked, first not in (None, asked)
    if any(shape[:2] == (asked, options[0]) for shape in shapes):
        return min(asked, options[0]), True  # time first, or beside a constant as long as a row
    if may_be_samples(batch, is_whole_batch=True) and len(batch) < asked:
        return len(batch), len(batch) <= 3 and first is not None
    return None


def _by_layout(batch: Any, options: list[int], first: int | None) -> tuple[int, bool]:
    if len(options) == 1:
        return options[0], False
    fields = _fields(batch) or []
    if len(fields) > 1 and all(may_be_samples(field, False) for field in fields):
        return options[0], first is not None and options[0] != 1  # samples, or views of `first`?
    if first is None:
        return options[0], True
    return first, any(_has_list_of(batch, other) for other in options if other != first)


def _usual_size(batch: Any, asked: int | None) -> int | None:
    """The quick case: a few tensors that all have the expected length."""
    if type(batch) is dict:
        batch = batch.values()
    elif type(batch) not in (tuple, list) or len(batch) > 3:
        return None
    for field in batch:
        if type(field) is not Tensor or not (shape := field.shape):
            return None
        if shape[0] != (asked := asked or shape[0]):
            return None
    return asked if batch else None


def _without_agreement(batch: Any, asked: int | None, shapes: list[Shape]) -> tuple[int, bool]:
    """For an object that can't be looked into, or fields that differ, as a graph's do."""
    is_container = isinstance(batch, Mapping | list | tuple)
    if hasattr(batch, "__len__") and not is_container and len(batch) <= (asked or len(batch)):
        return len(batch), False
    lengths = [shape[0] for shape in shapes]
    if asked is None:
        return next(iter(lengths), 1), True
    if asked in lengths or _has_list_of(batch, asked):
        return asked, any(length < asked and lengths.count(length) > 1 for length in lengths)
    fewer_labels = [shape[0] for shape in shapes if len(shape) == 1 and shape[0] < asked]
    return max(fewer_labels, default=asked), True


def _allowed(value: Any, is_whole_batch: bool = False) -> list[int] | None:
    """The numbers of samples that the value can hold, the likeliest first. None allows any."""
    if isinstance(value, PackedSequence):
        return [int(value.batch_sizes[0])]
    if _is_array(value):
        return list(dict.fromkeys(value.shape[:2]))  # batch first, or time first
    if (fields := _fields(value)) is None:
        return None
    shared = None
    fields = [field for field in fields if not _is_square(getattr(field, "shape", ()))] or fields
    for allowed in map(_allowed, fields):
        if allowed is not None:
            shared = allowed if shared is None else [each for each in shared if each in allowed]
    if may_be_samples(value, is_whole_batch):
        return list(dict.fromkeys([len(value), *(shared or ())]))
    return shared


def _has_list_of(value: Any, length: int, is_whole_batch: bool = True) -> bool:
    if may_be_samples(value, is_whole_batch) and len(value) == length:
        return True
    return any(_has_list_of(field, length, False) for field in _fields(value) or ())


def may_be_samples(value: Any, is_whole_batch: bool) -> bool:
    """Whether it is a list with an entry per sample, rather than one per field."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    if is_whole_batch and value and _is_array(value[0]):  # like (inputs, targets)
        is_ragged = len({item.shape[:1] for item in value if _is_array(item)}) > 1
        if not (is_ragged or len(value) > 3) or isinstance(value, tuple):
            return False
    return _are_alike(value)


def _are_alike(values: Any) -> bool:
    return len(set(map(_structure, _fields(values) or ()))) <= 1


def _shapes(value: Any) -> list[Shape]:
    if _is_array(value):
        return [tuple(value.shape)]
    return [shape for field in _fields(value) or () for shape in _shapes(field)]


def _structure(value: Any) -> Any:
    if _is_array(value):
        return value.ndim, getattr(value, "dtype", None)
    fields = _fields(value)
    return type(value) if fields is None else frozenset(map(_structure, fields))


def _fields(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value.values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if not isinstance(value, list | tuple):
        return None
    is_flat = value and all(isinstance(end, str | int | float) for end in (value[0], value[-1]))
    return [value[0]] if is_flat and len(value) > 8 else list(value)  # tokens may be thousands


def _is_square(shape: Shape) -> bool:
    """Such as a causal mask, which the samples share."""
    return len(shape) == 2 and shape[0] == shape[1]


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 and not getattr(value, "is_nested", False)
