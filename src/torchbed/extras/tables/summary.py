"""What a run says at its start about the table."""

import logging
from typing import Any

import numpy as np

from torchbed.engine import Data, Spec
from torchbed.extras.tables.features import UNKNOWN, Column
from torchbed.extras.tables.kinds import LeftOut
from torchbed.utils.terminal import log_table
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)


def log_columns(report: dict[str, Any]) -> None:
    """Takes for each name why it is `LeftOut`, or the fitted column with its values."""
    rows = [("column", "taken as", "")]
    for name, entry in report.items():
        is_left_out = isinstance(entry, LeftOut)
        rows.append((name, "left out", entry.reason) if is_left_out else (name, *_describe(*entry)))
    log_table(log, rows)
    if guessed := [name for name, x in report.items() if isinstance(x, LeftOut) and x.is_guess]:
        log.warning(
            "Left out %s. To use one, name it in data.numeric or data.categorical.",
            printable(list_some(guessed, 30)),
        )


def log_rows(data: Data, spec: Spec) -> None:
    splits = {"training": data.train, "validation": data.val, "test": data.test}
    log.info("Rows: %s.", ", ".join(f"{len(x):,} for {name}" for name, x in splits.items() if x))
    if "classes" in spec:
        counts = data.train.labels.bincount(minlength=spec["num_classes"]).tolist()
        sizes = [f"{name} ({n:,})" for name, n in zip(spec["classes"], counts, strict=True)]
        target = f"{len(sizes)} classes, in training {list_some(sizes, 10)}"
    else:
        target = f"a number, with mean {spec['target_mean']:.6g} and std {spec['target_std']:.4g}"
    log.info("%s", printable(f"Predicting {spec['target']}: {target}."))


def _describe(column: Column, values: np.ndarray) -> tuple[str, str]:
    if "categories" in column:
        names = [name or "(empty)" for name in column["categories"]]
        others = (values == UNKNOWN).sum()
        rest = f"; {others:,} row(s) with others" if others else ""
        return f"{len(names)} categories", list_some(names, 4) + rest
    missing = np.isnan(values).sum()
    filled = f"; {missing:,} missing, filled with {column['fill']:.4g}" if missing else ""
    return "number", f"mean {column['mean']:.4g}, std {column['std']:.4g}{filled}"
