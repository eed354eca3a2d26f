"""A table's columns as arrays of numbers, of dates, or of codes for their texts.

A column is read in each possible way. If the ways that fit give different values, and nothing says
which is meant, it is refused.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from torchbed.engine import UsageError
from torchbed.extras.tables import parsing
from torchbed.extras.tables.file import TableFile, pa, pc
from torchbed.extras.tables.parsing import DAY_FORMATS, MARKS, DateOrder, Decimal, class_name
from torchbed.utils.errors import warn_once
from torchbed.utils.text import printable

# These mean "missing" among numbers and dates. Among texts they may be meant: NA is Namibia too.
NO_NUMBER = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "--", ".")
NO_TEXT = ("", "n/a", "#n/a", "<na>", "nan", "null")
TRIED_FIRST = 20  # cells, which rule out most ways to read a column
YEAR = 365.2425 * 86400

# For each way to read a column: the values, or the index of the first row that doesn't fit.
Readings = dict[str, np.ndarray | int]


class Notation(NamedTuple):
    """How a file spells its values. The fields are keys of `data`."""

    missing: Sequence[str | float] = ()
    decimal: Decimal | None = None
    date_order: DateOrder | None = None


class Texts(NamedTuple):
    names: list[str]  # each once; "" for a missing one
    codes: np.ndarray  # each row's index into `names`

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.names))


class Dates(NamedTuple):
    seconds: np.ndarray  # Unix time; NaN for a missing date
    order: str | None  # of day, month and year, if the cells or the user have shown it


class Cells:
    """Columns go by their index in the file. A missing number is NaN."""

    def __init__(
        self,
        file: TableFile,
        notation: Notation,
        holds_texts: Collection[int] = (),  # columns in which 1,2 says nothing about decimals
        usual_mark: str | None = None,  # the training file's, for a file that doesn't show its own
    ) -> None:
        self.file, self.notation = file, notation
        self.holds_texts, self.usual_mark = set(holds_texts), usual_mark
        self.missing = {str(text).strip().lower() for text in notation.missing}
        self.no_value = {*NO_NUMBER, "nat", *self.missing}
        self.texts, self._as_dates = cache(self._texts), cache(self._read_dates)

    @property
    def mark(self) -> str | None:
        """The file's decimal mark, if it shows one."""
        if self.notation.decimal or len(self._marks_in_use) == 1:
            return self.notation.decimal or next(iter(self._marks_in_use))
        return None if self.file.separator else "point"

    def has_numbers(self, column: int) -> bool:
        """Whether each cell is a number or missing."""
        return bool(_fitting(self._as_numbers[column]))

    def has_dates(self, column: int) -> bool:
        return any(not np.isnan(x).all() for x in _fitting(self._as_dates(column)).values())

    def numbers(self, column: int, advice: str = "") -> np.ndarray:
        """`advice` goes into the error about a cell that is no number."""
        if not (fitting := _fitting(self._as_numbers[column])):
            raise self.not_a_number(column, advice)
        values = next(iter(fitting.values()))
        if (row := _first_difference(fitting)) is not None:
            likely = "comma" if self.file.separator == ";" else "point"
            if not (self.mark or (likely == self.usual_mark and not self._marks_in_use)):
                raise self.refuse(
                    column,
                    row,
                    "in which the mark may stand before decimals or between thousands. Say which "
                    "is the decimal mark: data.decimal=point or data.decimal=comma",
                )
            values = fitting[self.mark or likely]
        for text in self.missing:  # This finds -999 also where it is written -999.0.
            with suppress(ValueError):
                values = np.where(values == float(text), np.nan, values)
        if (is_infinite := np.isinf(values)).any():
            reason = "which is infinite. Correct it, or set data.missing=[inf]"
            raise self.refuse(column, is_infinite.argmax(), reason)
        return values

    def dates(self, column: int, advice: str = "", usual_order: str | None = None) -> Dates:
        """`usual_order` is the training file's."""
        readings = self._as_dates(column)
        if order := self.notation.date_order or usual_order:
            readings = {way: readings[way] for way in ("clear", order)}
        if not (fitting := _fitting(readings)):
            in_order = f"in the order {order} of data.date_order, or " if order else ""
            reason = f"which is no date. Write the column's dates alike, {in_order}as in 2024-03-01"
            raise self._unreadable(column, _rows_read(readings), reason, advice)
        way, seconds = next(iter(fitting.items()))
        # Most dates like 31/02/21 fit as ymd, also where they are slips in another order.
        if (row := _first_difference(fitting)) is not None or (way == "ymd" and not order):
            keys = " or ".join(f"data.date_order={each}" for each in fitting)
            reason = f"in which the order of day, month and year is unclear. Set {keys}"
            raise self.refuse(column, row or 0, f"{reason}. {advice}".removesuffix(". "))
        last = int(np.nan_to_num(seconds, nan=-np.inf).argmax())
        is_short = not re.search(r"\d{4}", self.file.cell(column, last))
        if is_short and (seconds < seconds[last] - 60 * YEAR).any():  # 68 is 2068, and 69 is 1969.
            raise self.refuse(column, last, "whose century is unclear. Write years with 4 digits")
        return Dates(seconds, order or (way if len(fitting) == 1 and way != "clear" else None))

    def times(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The column that `data.time` names, as numbers, for these rows."""
        column = self.file.column(name, "data.time")
        if _rows_read(self._as_dates(column)) > _rows_read(self._as_numbers[column]):
            times = self.dates(column).seconds[rows]
        else:
            times = self.numbers(column)[rows]
        if np.isnan(times).any():
            reason = "but data.time needs a number or a date in each row. Fill it in"
            raise self.refuse(column, rows[np.isnan(times).argmax()], reason)
        return times

    def not_a_number(self, column: int, advice: str) -> UsageError:
        row = _rows_read(self._as_numbers[column])
        if re.fullmatch(r"[-+]?\d*[.,]\d+", self.file.cell(column, row)):
            reason = "with another decimal mark than the rest, or than data.decimal"
            return self.refuse(column, row, f"{reason}. Make them agree")
        return self._unreadable(column, row, "which is no number. Leave a bare number", advice)

    def refuse(self, column: int, row: Any, reason: str) -> UsageError:
        cell = self.file.cell(column, row)
        shown = f'"{cell[:40]}{"..." * (len(cell) > 40)}"' if cell else "empty"
        where = f"In row {self.file.row_numbers[row]} of {self.file.path}, {self.file.name(column)}"
        return UsageError(printable(f"{where} is {shown}, {reason}."))

    def _unreadable(self, column: int, row: Any, reason: str, advice: str) -> UsageError:
        reason += f", or if it means that there is none, add it to data.missing. {advice}"
        return self.refuse(column, row, reason.removesuffix(". "))

    def _texts(self, column: int) -> Texts:
        written = _distinct(self.file.columns[column])
        merged: dict[str, int] = {}
        codes = [merged.setdefault(self._clean(text), len(merged)) for text in written.names]
        self._warn_of_merged(column, written.names)
        return Texts(list(merged), np.array(codes)[written.codes])

    @cached_property
    def _as_numbers(self) -> list[Readings]:
        return for_each(self._read_numbers, range(len(self.file.names)))

    def _read_numbers(self, column: int) -> Readings:
        if column in self.file.numbers:
            return dict.fromkeys(MARKS, self.file.numbers[column])
        marks = [self.notation.decimal] if self.notation.decimal else MARKS
        return self._read(column, parsing.read_number, marks)

    def _read_dates(self, column: int) -> Readings:
        return self._read(column, parsing.read_date, DAY_FORMATS)

    def _read(self, column: int, parse: Callable[..., Any], ways: Iterable[str]) -> Readings:
        def parse_until_failure(texts: list[str], way: str) -> list[float]:
            values = []
            for text in map(str.strip, texts):
                if (value := np.nan if text.lower() in self.no_value else parse(text, way)) is None:
                    break
                values.append(value)
            return values

        cells = self.file.columns[column]
        first = [text or "" for text in cells[:TRIED_FIRST].to_pylist()]
        readings: Readings = {}
        for way in ways:
            if (count := len(parse_until_failure(first, way))) < len(first):
                readings[way] = count
            elif (cast := self._cast(cells, way)) is not None:
                readings[way] = cast
            else:
                names, codes = _distinct(cells)
                values = np.array(parse_until_failure(names, way))
                has_failed = (count := len(values)) < len(names)
                readings[way] = int(np.argmax(codes == count)) if has_failed else values[codes]
        return readings

    def _cast(self, cells: pa.ChunkedArray, way: str) -> np.ndarray | None:
        """A shortcut: Arrow reads plain numbers and ISO dates much faster than `parsing`."""
        if way == "comma" and not pc.any(pc.match_substring(cells, ".")).as_py():
            cells, way = pc.replace_substring(cells, ",", "."), "point"
        if way not in ("point", "clear"):
            return None
        for has_gaps in (True,) if self.missing else (False, True):
            if has_gaps:
                cells = pc.utf8_trim_whitespace(cells)
                is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(self.no_value))
                cells = pc.if_else(is_missing, None, cells)
            with suppress(pa.ArrowInvalid):
                if way == "point":
                    return cells.cast(pa.float64()).to_numpy()
                return cells.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 1e6
        return None

    @cached_property
    def _marks_in_use(self) -> set[str]:
        """Those of the columns that only one mark reads."""
        found = {}
        for column, readings in enumerate(self._as_numbers):
            if column not in self.holds_texts and len(marks := [*_fitting(readings)]) == 1:
                found[marks[0]] = printable(self.file.name(column))
        if len(found) > 1:
            warn_once(
                f"{found['comma']} is read with a decimal comma, and {found['point']} with a "
                "point. If one holds lists or codes, name it in data.categorical."
            )
        return set(found)

    def _clean(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())
        if text.lower() in NO_TEXT or text.lower() in self.missing:
            return ""
        is_decimal = "," in text and re.fullmatch(r"-?\d+,\d\d?", text)
        return class_name(text.replace(",", ".") if is_decimal else text)

    def _warn_of_merged(self, column: int, texts: Iterable[str]) -> None:
        """1 and 1.0 are one category, as formats differ in that. Some codes tell them apart."""
        spellings: dict[str, str] = {}
        for text in filter(re.compile(r"-?\d+([.,]00?|\.0*)?").fullmatch, map(str.strip, texts)):
            if (first := spellings.setdefault(self._clean(text), text)) != text:
                both = printable(f"In {self.file.name(column)}, {first} and {text}")
                warn_once(f"{both} count as one. If they differ, put a letter before each.")
                return


def for_each(function: Callable[[Any], Any], columns: Iterable[Any]) -> list[Any]:
    """Arrow and NumPy release the interpreter's lock, so threads can share the columns."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, columns))


def _distinct(cells: pa.ChunkedArray) -> Texts:
    """The names come in the order of their first rows."""
    encoded = cells.fill_null("").dictionary_encode().combine_chunks()
    return Texts(encoded.dictionary.to_pylist(), encoded.indices.to_numpy())


def _fitting(readings: Readings) -> dict[str, np.ndarray]:
    return {way: values for way, values in readings.items() if isinstance(values, np.ndarray)}


def _rows_read(readings: Readings) -> int:
    """By the way that reads furthest."""
    return max(each if isinstance(each, int) else len(each) for each in readings.values())


def _first_difference(fitting: dict[str, np.ndarray]) -> int | None:
    first, *others = fitting.values()
    for other in others:
        if (differs := (first != other) & ~np.isnan(first)).any():
            return int(differs.argmax())
    return None
