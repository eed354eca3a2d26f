"""What a run says at its start about the table."""

import logging
from typing import Any

import numpy as np

from torchbed.engine import Data, Spec
from torchbed.extras.tables.cells import Dates, Texts
from torchbed.extras.tables.features import UNKNOWN, Column, codes_in
from torchbed.extras.tables.kinds import LeftOut
from torchbed.utils.terminal import log_table
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

MOST_LISTED = 100  # columns


def log_columns(report: dict[str, Any]) -> None:
    """Takes for each name why it is `LeftOut`, or the fitted column with its values."""
    rows = [("column", "taken as", "")]
    for name, entry in [*report.items()][:MOST_LISTED]:
        is_left_out = isinstance(entry, LeftOut)
        rows.append((name, "left out", entry.reason) if is_left_out else (name, *_describe(*entry)))
    if len(report) > MOST_LISTED:
        rows.append((f"and {len(report) - MOST_LISTED:,} more", "", ""))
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


def _describe(column: Column, values: np.ndarray | Dates | Texts) -> tuple[str, str]:
    if isinstance(values, Texts):
        names = [name or "(empty)" for name in column["categories"]]
        others = (codes_in(column["categories"], values) == UNKNOWN).sum()
        rest = f"; {others:,} row(s) with others" if others else ""
        return f"{len(names)} categories", list_some(names, 4) + rest
    count = np.isnan(values.seconds if isinstance(values, Dates) else values).sum()
    missing = f"; {count:,} missing, filled with the median" if count else ""
    if isinstance(values, Dates):
        first, last = (np.datetime64(int(column[end] // 86400), "D") for end in ("first", "last"))
        cycles = f", with cycles: {', '.join(column['cycles'])}" if column["cycles"] else ""
        return "date", f"{first} to {last}{cycles}{missing}"
    return "number", f"mean {column['mean']:.4g}, std {column['std']:.4g}{missing}"
