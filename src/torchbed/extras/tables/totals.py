"""A spreadsheet often has a row that sums up the others, and is no sample."""

import re

import numpy as np

from torchbed.engine import Spec, UsageError
from torchbed.extras.tables.cells import Cells
from torchbed.utils.text import printable

EXAMINED = 3  # of the last rows
FEWEST_TERMS = 5  # fewer may add up to the next row by chance

_NAMES = re.compile(r"(grand )?totals?|sum|summe|gesamt|average|mean", re.IGNORECASE)


def refuse_by_name(cells: Cells) -> None:
    query = f"SELECT c0::TEXT FROM cells WHERE rowid = {cells.kept[-1]}"
    (label,) = cells.file.database.execute(query).fetchone()
    if label and _NAMES.fullmatch(label.strip(" :")) and sum(cells.as_written(0) == label) == 1:
        raise _refuse(cells, -1, f"is called {label}")


def refuse_sums(cells: Cells, spec: Spec, raw: np.ndarray, targets: np.ndarray) -> None:
    """In any language: a row in which most numbers are the sums of those above or below it."""
    numbers = raw[:, ["categories" not in column for column in spec["columns"]]]
    if "classes" not in spec:
        numbers = np.column_stack([numbers, targets])
    last = range(max(len(numbers) - EXAMINED, 0), len(numbers))
    for row, others in [(0, numbers[1:]), *((row, numbers[:row]) for row in last)]:
        is_sum = np.isclose(numbers[row], np.nansum(others, axis=0), rtol=1e-4, atol=0)
        terms = (np.abs(others[:, is_sum]) > 0).sum(axis=0)
        if 2 * (terms >= FEWEST_TERMS).sum() > (np.abs(numbers[row]) > 0).sum():
            raise _refuse(cells, row, "holds the sums of the other rows")


def _refuse(cells: Cells, row: int, reason: str) -> UsageError:
    where = f"Row {cells.rows[row]} of {cells.file.path}"
    return UsageError(printable(f"{where} {reason}, and so is no sample. Remove it."))
