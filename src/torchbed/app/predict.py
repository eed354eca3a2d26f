"""`mode=predict`: one row per sample in `predictions.csv`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torchbed.app import record
from torchbed.app.data_class import call_with_keys, data_class
from torchbed.app.launch import cluster
from torchbed.app.plan import Plan
from torchbed.app.prediction_columns import ONE_EACH, as_columns
from torchbed.engine import Data, Spec, Task, Trainer, UsageError
from torchbed.engine.evaluate import Prediction
from torchbed.engine.streams import is_map_style
from torchbed.utils.files import write_text
from torchbed.utils.text import format_csv

log = logging.getLogger(__name__)


def predict(trainer: Trainer, task: Task, data: Data, plan: Plan, spec: Spec) -> dict[str, Any]:
    unreadable: list[str] = []
    if location := plan.config["input"]:
        read_inputs = data_class(plan.config).read_inputs
        data.test = call_with_keys(read_inputs, plan.config, location, spec)
        unreadable = getattr(data.test, "unreadable", [])
        data.num_workers = plan.config["data"].get("num_workers", 0)
        trainer.limit_test_batches = 1.0
    batches = trainer.predict(task, data, plan.checkpoint)
    limit = trainer.limit_test_batches
    takes_all = isinstance(limit, float) and limit == 1  # an int counts batches
    columns = _table(batches, data.test, takes_all)
    path = plan.folder / "predictions.csv"
    if cluster.rank() == 0:
        write_text(path, format_csv([columns, *zip(*columns.values(), strict=True)]))
    if unreadable and not plan.config["data"].get("skip_unreadable"):
        if cluster.rank() == 0:
            record.write_config(plan)
            record.write_result(plan, "running")
        raise UsageError(
            f"{len(unreadable)} file(s) could not be read. The others' rows are in {path}. "
            "data.skip_unreadable=true accepts that."
        )
    return {"files": [path.name], "skipped": list(unreadable)}


def _table(batches: list[Prediction], split: Any, takes_all: bool) -> dict[str, Any]:
    """Puts first what tells the samples apart: the split's own columns, its paths or an index."""
    predicted, mismatch = as_columns(batches)
    count = len(next(iter(predicted.values()), []))
    if hasattr(split, "source_columns"):
        sources = split.source_columns()
    elif (paths := getattr(split, "paths", None)) and "path" not in predicted:
        sources = {"path": paths}
    else:
        indices = _indices(batches, split, takes_all) or range(count)
        if not mismatch and len(indices) != count:  # A collate function may have dropped some.
            mismatch = f"predict_step gave {count} entries for {len(indices)} samples."
        if mismatch:  # it may be meant: a row for each box, with a column that says whose it is
            log.warning("%s So the rows of predictions.csv aren't samples. %s", mismatch, ONE_EACH)
            indices = range(count)
        rows = sorted(range(count), key=indices.__getitem__)
        columns = ({} if paths else {"index": indices}) | predicted
        return {name: [cells[row] for row in rows] for name, cells in columns.items()}
    if mismatch:
        raise UsageError(f"{mismatch} {ONE_EACH}")
    for size in map(len, sources.values()):
        if count > size or (takes_all and count < size):
            raise UsageError(f"predict_step gave {count} entries for {size} samples. {ONE_EACH}")
    columns = {name: cells[:count] for name, cells in sources.items()}
    for name, cells in predicted.items():
        while name in columns:
            name = f"predicted_{name}"
        columns[name] = cells
    return columns


def _indices(batches: list[Prediction], split: Any, takes_all: bool) -> Sequence[Any] | None:
    """The samples' indices in their `Dataset`, in the order of the batches, if those are known."""
    if isinstance(split, Mapping):
        return None  # The rows of several splits are counted through.
    if is_map_style(split):
        return range(len(split)) if takes_all else None
    lists = [x.tolist() if hasattr(x, "tolist") else x for *_, x in batches]
    if not all(isinstance(each, Sequence) for each in lists):
        return None
    return [x.item() if hasattr(x, "item") else x for each in lists for x in each]
