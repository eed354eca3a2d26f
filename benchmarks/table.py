"""The recipe for tables: its scores beside linear models', and the time to load."""

import statistics
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.measure import compare, run_python
from torchbed import Run
from torchbed.utils.text import format_table

ROWS = 1_000_000


def whole(split: Any) -> Any:
    return split.load_batch(*[torch.arange(len(split))] * 2)


def scores(options: Namespace) -> None:
    """Five folds with default settings, and scikit-learn's linear models on the same rows."""
    from sklearn import datasets, linear_model

    from torchbed.extras.tables.data import Table

    cases = {
        "breast_cancer": ("mlp", "acc", linear_model.LogisticRegression()),
        "diabetes": ("regressor", "r2", linear_model.LinearRegression()),
    }
    rows = [("table", "score", "torchbed", "linear")]
    for name, (model, metric, linear) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/{name}.csv"
            getattr(datasets, f"load_{name}")(as_frame=True).frame.to_csv(path, index=False)
            data = ("data=table", f"data.path={path}", "data.target=target", f"model={model}")
            sweep = ("-m", "data.fold=0,1,2,3,4", "seed=0,1,2", f"hydra.sweep.dir={folder}/sweep")
            run_python("train.py", *data, *sweep)
            ours = [
                Run(x.parent).result["metrics"] for x in Path(folder).glob("sweep/*/result.json")
            ]
            theirs = []
            for fold in range(5):
                table = Table(path, "target", regression=metric == "r2", fold=fold)
                table.setup(None)
                linear.fit(*whole(table.train))
                splits = {f"val/{metric}": table.val, f"test/{metric}": table.test}
                theirs.append({key: linear.score(*whole(x)) for key, x in splits.items()})
        for key in theirs[0]:
            means = (statistics.fmean(run[key] for run in side) for side in (ours, theirs))
            rows.append((name, key, *(f"{mean:.4f}" for mean in means)))
    print(format_table(rows))


def large_frame() -> Any:
    import pandas

    generator = np.random.default_rng(0)
    columns = {f"x{n}": generator.normal(size=ROWS).round(5) for n in range(15)}
    columns |= {f"count{n}": generator.integers(0, 99, ROWS) for n in range(2)}
    columns |= {name: generator.choice(["north", "south", "east"], ROWS) for name in "aby"}
    return pandas.DataFrame(columns)


def seconds(read: Any, path: str) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def loading(options: Namespace) -> None:
    """A million rows of 20 columns, from the file to the three splits."""
    import duckdb
    import pandas

    from torchbed.extras.tables.data import Table

    frame = large_frame()
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(f"{folder}/plain.csv", index=False)
        frame.to_csv(f"{folder}/commas.csv", index=False, sep=";", decimal=",")
        frame.to_json(f"{folder}/a.jsonl", orient="records", lines=True)
        duckdb.read_csv(f"{folder}/plain.csv").write_parquet(f"{folder}/a.parquet")
        sides = {"pandas.read_csv alone": partial(seconds, pandas.read_csv, f"{folder}/plain.csv")}
        for name in ("plain.csv", "commas.csv", "a.jsonl", "a.parquet"):
            sides[name] = partial(seconds, lambda x: Table(x, "y").setup(None), f"{folder}/{name}")
        compare(sides, options.rounds)


def copies(options: Namespace) -> None:
    """Loading those rows from CSV and from Parquet, with and without the search for copies."""
    import duckdb

    from torchbed.data.split_record import Samples
    from torchbed.extras.tables.data import Table

    class Unsearched(Table):
        def _samples(self, cells: Any, values: Any, targets: Any, *others: Any) -> Samples:
            return Samples(len(targets), targets=targets.astype(np.int64))

    def load(kind: Any, path: str) -> Any:
        return partial(seconds, lambda path: kind(path, "y").setup(None), path)

    frame = large_frame()
    repeated = frame.iloc[np.random.default_rng(0).integers(0, ROWS, ROWS)]
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in (("plain", frame), ("copies", repeated)):
            rows.to_csv(f"{folder}/{name}.csv", index=False)
            duckdb.read_csv(f"{folder}/{name}.csv").write_parquet(f"{folder}/{name}.parquet")
        for ending in ("csv", "parquet"):
            sides = {
                f"{ending}, no search": load(Unsearched, f"{folder}/plain.{ending}"),
                "no copies to find": load(Table, f"{folder}/plain.{ending}"),
                "37% are copies": load(Table, f"{folder}/copies.{ending}"),
            }
            compare(sides, options.rounds)
