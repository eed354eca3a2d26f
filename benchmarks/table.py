"""The recipe for tables: its scores beside scikit-learn's, and the time to load."""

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
    """Five folds with default settings, and scikit-learn's models on the same features."""
    from sklearn import datasets, ensemble, linear_model
    from vega_datasets import local_data

    from torchbed.extras.tables.data import Table

    trees = ensemble.HistGradientBoostingRegressor(random_state=0)
    logistic, linear = linear_model.LogisticRegression(), linear_model.LinearRegression()
    cases = {
        "breast cancer": (datasets.load_breast_cancer(as_frame=True).frame, "target", logistic),
        "diabetes": (datasets.load_diabetes(as_frame=True).frame, "target", linear),
        "cars": (local_data.cars(), "Miles_per_Gallon", trees),
        "Seattle weather": (local_data.seattle_weather(), "temp_max", trees),
    }
    rows = [("table", "score", "torchbed", "scikit-learn", "")]
    for name, (frame, target, theirs) in cases.items():
        model, score = ("mlp", "test/acc") if theirs is logistic else ("regressor", "test/r2")
        with tempfile.TemporaryDirectory() as folder:
            frame.to_csv(path := f"{folder}/a.csv", index=False)
            data = ("data=table", f"data.path={path}", f"data.target={target}", f"model={model}")
            sweep = ("-m", "data.fold=0,1,2,3,4", "seed=0,1,2", f"hydra.sweep.dir={folder}/sweep")
            run_python("train.py", *data, *sweep)
            runs = [Run(x.parent) for x in Path(folder).glob("sweep/*/result.json")]
            found: list[list[float]] = [[run.result["metrics"][score] for run in runs], []]
            for fold in range(5):
                table = Table(path, target, regression=model == "regressor", fold=fold)
                table.setup(None)
                found[1].append(theirs.fit(*whole(table.train)).score(*whole(table.test)))
        means = (f"{statistics.fmean(side):.3f}" for side in found)
        rows.append((name, score, *means, type(theirs).__name__))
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


def read_columns(path: str) -> None:
    """What `pandas.read_csv` does too, with no splits, search for copies or scaling."""
    from torchbed.extras.tables import kinds
    from torchbed.extras.tables.cells import Cells, Notation
    from torchbed.extras.tables.file import Dialect, TableFile

    cells = Cells(TableFile(path, Dialect()), Notation())
    for column in range(len(cells.file.names)):
        kinds.take(cells, column)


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
        sides["plain.csv, to its columns"] = partial(seconds, read_columns, f"{folder}/plain.csv")
        for name in ("plain.csv", "commas.csv", "a.jsonl", "a.parquet"):
            sides[name] = partial(seconds, lambda x: Table(x, "y").setup(None), f"{folder}/{name}")
        compare(sides, options.rounds)


def wide(options: Namespace) -> None:
    """300 rows of 500 and of 5,000 columns."""
    import pandas

    from torchbed.extras.tables.data import Table

    generator, sides = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder:
        for width in (500, 5000):
            frame = pandas.DataFrame(generator.normal(size=(300, width)).round(3)).add_prefix("x")
            frame.assign(y=["a", "b"] * 150).to_csv(path := f"{folder}/{width}.csv", index=False)
            sides[f"{width} columns"] = partial(seconds, lambda x: Table(x, "y").setup(None), path)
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
