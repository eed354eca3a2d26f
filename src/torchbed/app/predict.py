"""`mode=predict`: one row per sample in `predictions.csv`."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from torchbed.app.data_class import call_with_keys, data_class
from torchbed.app.launch import cluster
from torchbed.app.run.plan import Plan
from torchbed.engine import Data, Spec, Task, Trainer, UsageError
from torchbed.utils.files import write_text
from torchbed.utils.text import format_csv

ONE_EACH = "Give one for each sample, such as a list with a tensor of boxes for each image."


def predict(trainer: Trainer, task: Task, data: Data, plan: Plan, spec: Spec) -> dict[str, Any]:
    unreadable: list[str] = []
    if location := plan.config["input"]:
        read_inputs = data_class(plan.config, spec).read_inputs
        data.test = call_with_keys(read_inputs, plan.config, location, spec)
        unreadable = getattr(data.test, "unreadable", [])
        data.num_workers = plan.config["data"].get("num_workers", 0)
        trainer.limit_test_batches = 1.0
    predicted = _as_columns(trainer.predict(task, data, plan.checkpoint))
    limit = trainer.limit_test_batches
    takes_all = isinstance(limit, float) and limit == 1  # an int counts batches
    columns = _with_sources(predicted, data.test, takes_all)
    path = plan.folder / "predictions.csv"
    if cluster.rank() == 0:
        write_text(path, format_csv([columns, *zip(*columns.values(), strict=True)]))
    if unreadable and not plan.config["data"].get("skip_unreadable"):
        if cluster.rank() == 0:
            plan.write_config()
            plan.write_result("running")
        raise UsageError(
            f"{len(unreadable)} file(s) could not be read. The others' rows are in {path}. "
            "data.skip_unreadable=true accepts that."
        )
    return {"files": [path.name], "skipped": list(unreadable)}


def _with_sources(predicted: dict[str, list[Any]], split: Any, takes_all: bool) -> dict[str, Any]:
    """Puts first what tells the samples apart: the split's own columns, its paths or an index."""
    count = len(next(iter(predicted.values()), []))
    if hasattr(split, "source_columns"):
        sources = split.source_columns()
    elif (paths := getattr(split, "paths", None)) and "path" not in predicted:
        sources = {"path": paths}
    else:
        return ({} if paths else {"index": range(count)}) | predicted
    for size in map(len, sources.values()):
        if count > size or (takes_all and count < size):
            raise UsageError(f"predict_step gave {count} entries for {size} samples. {ONE_EACH}")
    columns = {name: cells[:count] for name, cells in sources.items()}
    for name, cells in predicted.items():
        while name in columns:
            name = f"predicted_{name}"
        columns[name] = cells
    return columns


def _as_columns(batches: list[Any]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for batch in batches:
        if type(batch) is tuple and all(getattr(each, "ndim", 0) for each in batch):
            batch = {f"prediction_{n}": each for n, each in enumerate(batch)}  # (boxes, scores)
        named = plain if isinstance(plain := _plain(batch), dict) else {"prediction": plain}
        for name, values in named.items():
            columns.setdefault(name, []).extend(map(_as_cell, _by_sample(name, values)))
    if len(lengths := {len(cells) for cells in columns.values()}) > 1:
        raise UsageError(
            f"predict_step gave columns of {min(lengths)} and of {max(lengths)} entries. {ONE_EACH}"
        )
    return columns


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
