"""`mode=predict`: one row per sample in `predictions.csv`."""

import logging
from typing import Any

from torchbed.app import record
from torchbed.app.data_class import call_with_keys, data_class
from torchbed.app.launch import cluster
from torchbed.app.plan import Plan
from torchbed.app.prediction_columns import ONE_EACH, as_columns
from torchbed.engine import Data, Spec, Task, Trainer, UsageError
from torchbed.engine.evaluate import Prediction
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
        if mismatch:  # it may be meant: a row for each box, with a column that says whose it is
            log.warning("%s So the rows of predictions.csv aren't samples. %s", mismatch, ONE_EACH)
        return ({} if paths else {"index": range(count)}) | predicted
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
