"""A spreadsheet often has a row that sums up the others, and is no sample."""

import re

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.tables.file import TableFile
from torchbed.utils.text import printable

EXAMINED = 3  # of the last rows
FEWEST_TERMS = 5  # Fewer may add up to the next row by chance.

_NAMES = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean)[ :]*", re.IGNORECASE)


def refuse_by_name(file: TableFile) -> None:
    label = file.cell(0, -1)
    if _NAMES.fullmatch(label) and sum(text.strip() == label for text in file.texts(0)) == 1:
        raise _refuse(file, -1, f"is called {label}")


def refuse_sums(file: TableFile, columns: list[np.ndarray]) -> None:
    """In any language: a row in which most numbers are the sums of those above or below it."""
    if not columns or len(file.row_numbers) <= FEWEST_TERMS:
        return
    totals = np.array([np.nansum(column) for column in columns])
    last = np.nan_to_num([column[-EXAMINED:] for column in columns])
    candidates = [(0, slice(1, None), np.nan_to_num([column[:1] for column in columns]))]
    candidates += [(row, slice(row), last[:, row:]) for row in range(-EXAMINED, 0)]
    for row, others, excluded in candidates:
        own = excluded[:, 0]
        sums = np.flatnonzero(np.isclose(own, totals - excluded.sum(1), rtol=1e-4, atol=0))
        count = sum((np.abs(columns[n][others]) > 0).sum() >= FEWEST_TERMS for n in sums)
        if 2 * count > np.count_nonzero(own):
            raise _refuse(file, row, "holds the sums of the other rows")


def _refuse(file: TableFile, row: int, reason: str) -> UsageError:
    where = f"Row {file.row_numbers[row]} of {file.path}"
    return UsageError(printable(f"{where} {reason}, and so is no sample. Remove it."))
