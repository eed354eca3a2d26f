"""The column to predict, as classes or as numbers."""

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.tables.cells import NO_NUMBER, Cells, Texts
from torchbed.extras.tables.features import UNKNOWN, codes_in
from torchbed.extras.tables.kinds import FEW_CATEGORIES, warn_of_numbers
from torchbed.extras.tables.parsing import warn_of_twins
from torchbed.utils.errors import warn_once
from torchbed.utils.text import list_some, printable

FEW_CLASSES = 20  # more numbers than this are classes only if they count up from 0 or 1


def find_classes(cells: Cells, column: int, are_stated: bool) -> list[str]:
    """`are_stated`: the user has said that the column holds categories."""
    texts = _labels(cells, column)
    names, subject = sorted(filter(None, texts.names)), printable(cells.file.name(column))
    if len(names) < 2:
        raise UsageError(f"data.target={subject} has {len(names)} class(es). It needs two or more.")
    numbers = [_as_number(name) for name in names]
    known = sorted(number for number in numbers if number is not None)
    counts_up = known in ([*range(len(names))], [*range(1, len(names) + 1)])
    are_quantities = 2 * len(known) > len(names) and not counts_up
    is_crowded = len(names) > FEW_CLASSES and (are_quantities or 2 * len(names) > len(texts.codes))
    has_fractions = are_quantities and len(names) > 5 and any(number % 1 for number in known)
    if (is_crowded or has_fractions) and not are_stated:
        raise UsageError(
            f"data.target={subject} has {len(names):,} different values, which don't look like "
            "classes. To predict a number, add model=regressor. If they are classes, name the "
            "column in data.categorical."
        )
    if len(names) > FEW_CATEGORIES and not known and not are_stated:
        warn_of_numbers(subject, texts)
    if single := [x for x, n in zip(texts.names, texts.counts, strict=True) if x and n == 1]:
        found = printable(list_some(single))
        warn_once(f"Only one row has the class {found}. If it is a header or a slip, mend it.")
    warn_of_twins(names)
    for name in [name for name in names if name.lower() in NO_NUMBER]:
        warn_once(f"{name} counts as a class. If it means that there is none, see data.missing.")
    return sorted(names, key=float) if len(known) == len(names) else names


def read_target(cells: Cells, column: int, classes: list[str] | None) -> np.ndarray:
    """Each row's number, or the place of its class. NaN where it is missing."""
    if classes is None:
        return cells.numbers(column, "To predict classes, use a classifier, such as model=mlp")
    texts = _labels(cells, column)
    codes = codes_in([*classes, ""], texts)
    if len(unknown := np.flatnonzero(codes == UNKNOWN)):
        row, label = cells.file.row_numbers[unknown[0]], texts.names[texts.codes[unknown[0]]]
        raise UsageError(
            printable(
                f"Row {row} of {cells.file.path} has the class {label}, which is none of the "
                f"training's ({list_some(classes, 6)}). Correct it, or remove the row."
            )
        )
    return np.where(codes == len(classes), np.nan, codes)


def _labels(cells: Cells, column: int) -> Texts:
    texts = cells.texts(column)
    if not cells.has_numbers(column):
        return texts
    return texts._replace(names=["" if x.lower() in NO_NUMBER else x for x in texts.names])


def _as_number(name: str) -> float | None:
    try:
        return float(name.replace(",", "."))
    except ValueError:
        return None
