"""Decides whether a column holds numbers, dates or categories, or is no feature at all."""

import logging
import re
from typing import NamedTuple

import numpy as np

from torchbed.extras.tables.cells import Cells, Dates, Texts
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

FEWEST_ROWS = 20  # below this, values that all differ say nothing
FEW_CATEGORIES = 10  # so many texts with numbers in them may be names, like 3G, 4G and 5G
EXAMINED = 1000  # of a column's most frequent texts
OTHERWISE = "If the column holds something else, name it in data.categorical or data.ignore"

_ID_WORD = re.compile(r"(.*[\W_])?(id|uuid|guid)|id[\W_].*", re.IGNORECASE)
_ID_IN_CAMEL_CASE = re.compile(r".*[a-z](Id|ID)")
# A bare ending would take "paid" and "lipid".
_ID_OF_A_THING = re.compile(
    r"(patient|subject|participant|person|user|customer|client|sample|case|record|order|account)"
    r"[\W_]?(id|no|nr|number)\.?|[epsu]id",
    re.IGNORECASE,
)
_ROW_NUMBER = re.compile(r"index|idx|row|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
# This is wider than what `parsing` reads: 3/4/01, 4. Mai 2001 or Mai 4, 2001.
_DAYS = (
    r"(\d{4}|\d\d?)[-/.]\d\d?[-/.]\d{1,4}",
    r"\d\d?\.?[- ][^\W\d]{3,9}\.?[- ]\d{2,4}",
    r"[^\W\d]{3,9}\.? \d\d?, \d{4}",
)
_DATE = re.compile(f"({'|'.join(_DAYS)})([ T,].*)?")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_WITH_A_DIGIT = re.compile(r".*\d.*")
# Also with a currency, a unit or spaces between thousands. 1st and 2nd are categories.
_NUMBER_IN_TEXT = re.compile(
    r"[-+\u2212$€£¥<>~( ]*[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?(?!(st|nd|rd|th)$)\D{0,6}"
)


class LeftOut(NamedTuple):
    reason: str
    is_guess: bool = True


def take(cells: Cells, column: int) -> np.ndarray | Dates | Texts | LeftOut:
    """A column that no key names: its numbers, dates or categories, or why it is left out."""
    name = cells.file.names[column]
    if column in cells.file.nested:
        return LeftOut("it holds lists or records")
    if not name:
        is_empty = cells.texts(column).names == [""]
        return LeftOut("empty", is_guess=False) if is_empty else LeftOut("it has no name")
    patterns = _ID_WORD, _ID_IN_CAMEL_CASE, _ID_OF_A_THING, _ROW_NUMBER
    if any(pattern.fullmatch(name) for pattern in patterns):
        return LeftOut("an identifier, by its name")
    if cells.has_dates(column):
        return cells.dates(column, OTHERWISE)
    if cells.has_numbers(column):
        return _take_numbers(cells.numbers(column, OTHERWISE), name)

    texts = cells.texts(column)
    if _share(_DATE, texts) >= 0.5:
        return cells.dates(column, OTHERWISE)  # It refuses the first cell that is no date.
    filled = int(texts.counts[[bool(text) for text in texts.names]].sum())
    are_few = len(texts.names) <= min(FEW_CATEGORIES, filled // 2)
    are_many = filled >= FEWEST_ROWS and 2 * len(texts.names) > filled
    numbers = _share(_NUMBER if are_few else _NUMBER_IN_TEXT, texts)
    # Many different texts among numbers are codes, as on tickets. A few are notes or slips.
    others = (1 - numbers) * min(len(texts.names), EXAMINED)
    if numbers >= 0.5 and not (are_many and numbers < 0.95 and others > FEW_CATEGORIES):
        raise cells.not_a_number(column, OTHERWISE)
    if are_many:
        return LeftOut("an identifier or free text, since most values differ")
    warn_of_numbers(name, texts)
    return texts


def warn_of_numbers(name: str, texts: Texts) -> None:
    """Only the user can tell an amount like CHF 12 from a name like Store 12."""
    if _share(_WITH_A_DIGIT, texts) >= 0.5:
        log.warning(
            "%s is taken as categories: %s. If those are amounts, leave bare numbers. If not, name "
            "it in data.categorical.",
            printable(name),
            printable(list_some(sorted(filter(None, texts.names)))),
        )


def _take_numbers(values: np.ndarray, name: str) -> np.ndarray | LeftOut:
    if (values[:EXAMINED] % 1 > 0).any():  # This spares most columns the passes below.
        return values
    if not len(known := values[~np.isnan(values)]):
        return LeftOut("empty", is_guess=False)
    if len(known) < FEWEST_ROWS or (known % 1).any():
        return values
    if len(np.unique(known)) < 0.95 * len(known):  # a row may have been entered twice
        return values
    low, high, steps = known.min(), known.max(), np.diff(known)
    if high - low < 2 * len(known):
        return LeftOut("an identifier, since its whole numbers count the rows")
    if (steps >= 0).all() or (steps <= 0).all():
        return LeftOut("an identifier, since its whole numbers differ and are sorted")
    if low >= 1e7 and len(f"{low:.0f}") == len(f"{high:.0f}"):
        return LeftOut("an identifier, since its long numbers differ")
    log.warning(
        "%s has another whole number in about each row. If it is an identifier, name it in "
        "data.ignore, and if not, in data.numeric.",
        printable(name),
    )
    return values


def _share(pattern: re.Pattern[str], texts: Texts) -> float:
    """How many of the different texts it fits, or of the cells, whichever is more."""
    counts = texts.counts
    frequent = [n for n in np.argsort(-counts, kind="stable")[:EXAMINED] if texts.names[n]]
    fits = np.array([bool(pattern.fullmatch(texts.names[n])) for n in frequent])
    return max(fits.mean(), np.average(fits, weights=counts[frequent])) if frequent else 0.0
