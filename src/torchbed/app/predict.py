"""`mode=predict`: one row per sample in `predictions.csv`."""

from collections.abc import Mapping
from typing import Any

from torchbed.app.data_class import data_class
from torchbed.app.launch import cluster
from torchbed.app.run.plan import Plan
from torchbed.engine import Data, Spec, Task, Trainer, UsageError
from torchbed.utils.files import write_text
from torchbed.utils.text import format_csv


def predict(trainer: Trainer, task: Task, data: Data, plan: Plan, spec: Spec) -> dict[str, Any]:
    unreadable: list[str] = []
    if location := plan.config["input"]:
        data.test = data_class(plan.config, spec).read_inputs(location, spec)
        unreadable = getattr(data.test, "unreadable", [])
        data.num_workers = plan.config["data"].get("num_workers", 0)
        trainer.limit_test_batches = 1.0
    predicted = _as_columns(trainer.predict(task, data, plan.checkpoint))
    count = len(next(iter(predicted.values()), []))
    paths = getattr(data.test, "paths", None)
    columns: dict[str, Any] = {"path": paths[:count]} if paths else {"index": range(count)}
    columns |= predicted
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


def _as_columns(batches: list[Any]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for batch in batches:
        named = batch if isinstance(batch, Mapping) else {"prediction": batch}
        for name, values in named.items():
            cells = values.tolist() if hasattr(values, "tolist") else values
            columns.setdefault(name, []).extend(cells)
    return columns
