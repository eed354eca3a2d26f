"""What `predict_step` returns, as columns of cells."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from torchbed.engine import UsageError
from torchbed.engine.evaluate import Prediction

ONE_EACH = "Give one for each sample, such as a list with a tensor of boxes for each image."


def as_columns(batches: list[Prediction]) -> tuple[dict[str, list[Any]], str | None]:
    """The columns, and a message if some batch's entries aren't one for each sample."""
    columns: dict[str, list[Any]] = {}
    mismatch = None
    are_tuples_columns = _are_tuples_of_columns(batches)
    for output, size, _ in batches:
        if are_tuples_columns:
            output = {f"prediction_{n}": each for n, each in enumerate(output)}
        named = plain if isinstance(plain := _plain(output), dict) else {"prediction": plain}
        if columns and named.keys() != columns.keys():
            raise UsageError(
                f"predict_step gave {', '.join(columns)} for one batch, and "
                f"{', '.join(named) or 'nothing'} for another. Give the same columns for each."
            )
        cells = {name: list(map(_as_cell, _by_sample(name, x))) for name, x in named.items()}
        if len(counts := {len(each) for each in cells.values()}) > 1:
            raise UsageError(
                f"predict_step gave columns of {min(counts)} and of {max(counts)} entries. "
                + ONE_EACH
            )
        if size and (count := max(counts, default=0)) != size:
            mismatch = mismatch or f"predict_step gave {count} entries for a batch of {size}."
        for name, each in cells.items():
            columns.setdefault(name, []).extend(each)
    return columns, mismatch


def _are_tuples_of_columns(batches: list[Prediction]) -> bool:
    """As in `return boxes, scores`. `unbind` gives a tuple too, with a member for each sample."""
    fit_as_columns = fit_as_samples = True
    for output, size, _ in batches:
        members = output if type(output) is tuple else ()
        lengths = {len(x) for x in members if isinstance(x, list) or getattr(x, "shape", None)}
        if not lengths:
            return False
        fit_as_columns &= lengths == {size}
        fit_as_samples &= len(members) == size
    return fit_as_columns or not fit_as_samples


def _by_sample(name: str, values: Any) -> Any:
    if isinstance(values, dict):  # of columns in its turn
        inner = [_by_sample(name, each) for each in values.values()]
        return [dict(zip(values, row, strict=True)) for row in zip(*inner, strict=True)]
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise UsageError(f"predict_step gave one value as {name}. Give one for each sample.")
    return values


def _plain(value: Any, for_json: bool = False) -> Any:
    """With lists and dicts in place of tensors, arrays and records."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(name): _plain(each, for_json) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, for_json) for each in value]
    is_beyond_json = for_json and isinstance(value, float) and not math.isfinite(value)
    return None if is_beyond_json else value


def _as_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(_plain(value, for_json=True), ensure_ascii=False, default=str)
    return value
