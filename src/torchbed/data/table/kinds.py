"""Decides whether a column holds numbers or categories, or is no feature at all."""

import logging
import re
from typing import NamedTuple

import numpy as np

from torchbed.data.table.cells import Cells, Texts
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

FEWEST_ROWS = 20  # below this, values that all differ say nothing
EXAMINED = 1000  # of a column's most frequent texts
IF_NO_NUMBERS = "If the column holds no numbers, name it in data.categorical or data.ignore"

_ID_WORD = re.compile(r"(.*[\W_])?(id|uuid|guid)|id[\W_].*", re.IGNORECASE)
_ID_IN_CAMEL_CASE = re.compile(r".*[a-z](Id|ID)")
_ROW_NUMBER = re.compile(r"index|idx|row|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2001-03-04
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}",  # 3/4/01
    r"\d\d?\.?[- ][^\W\d]{3,9}\.?[- ]\d{2,4}",  # 4-Mar-01
    r"[^\W\d]{3,9}\.? \d\d?, \d{4}",  # March 4, 2001
)
_DATE = re.compile(f"({'|'.join(_DAYS)})([ T].*)?")
# Also with a currency, a unit or spaces between thousands. 1st and 2nd are categories.
_NUMBER_IN_TEXT = re.compile(
    r"[-+\u2212$€£¥<>~( ]*[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?(?!(st|nd|rd|th)$)\D{0,6}"
)


class LeftOut(NamedTuple):
    reason: str
    is_guess: bool = True


def take(cells: Cells, column: int) -> np.ndarray | Texts | LeftOut:
    """A column that no key names: its numbers, its categories, or why it is left out."""
    name = cells.file.names[column].strip()
    if cells.is_nested(column):
        return LeftOut("it holds lists or records")
    if _ID_WORD.fullmatch(name) or _ID_IN_CAMEL_CASE.fullmatch(name) or _ROW_NUMBER.fullmatch(name):
        return LeftOut("an identifier, by its name")
    if not name:
        is_empty = cells.texts(column).names == [""]
        return LeftOut("empty", is_guess=False) if is_empty else LeftOut("it has no name")
    if cells.has_numbers(column):
        return _take_numbers(cells.numbers(column, IF_NO_NUMBERS), name)

    texts = cells.texts(column)
    counts = texts.counts
    frequent = [n for n in np.argsort(-counts, kind="stable")[:EXAMINED] if texts.names[n]]
    names, weights = [texts.names[n] for n in frequent], counts[frequent]
    if _mostly(_DATE, names, weights):
        return LeftOut("dates")
    if _mostly(_NUMBER_IN_TEXT, names, weights):
        raise cells.not_a_number(column, IF_NO_NUMBERS)
    filled = sum(count for text, count in zip(texts.names, counts, strict=True) if text)
    if filled >= FEWEST_ROWS and 2 * len(texts.names) > filled:
        return LeftOut("an identifier or free text, since most values differ")
    return texts


def _take_numbers(values: np.ndarray, name: str) -> np.ndarray | LeftOut:
    known = values[~np.isnan(values)]
    if not len(known):
        return LeftOut("empty", is_guess=False)
    if len(known) < FEWEST_ROWS or (known % 1).any() or len(np.unique(known)) < len(known):
        return values
    low, high, steps = known.min(), known.max(), np.diff(known)
    if high - low < 2 * len(known) or (steps > 0).all() or (steps < 0).all():
        return LeftOut("an identifier, since its whole numbers count the rows")
    if low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}"):
        return LeftOut("an identifier, since its long numbers all differ")
    log.warning(
        "%s has another whole number in each row. If it is an identifier, name it in data.ignore.",
        printable(name),
    )
    return values


def _mostly(pattern: re.Pattern[str], names: list[str], counts: np.ndarray) -> bool:
    """Whether it fits half of the different texts, or half of the cells."""
    fits = np.array([bool(pattern.fullmatch(name)) for name in names])
    return bool(names) and (fits.mean() >= 0.5 or np.average(fits, weights=counts) >= 0.5)
