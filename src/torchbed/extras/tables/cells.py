"""A table's columns as arrays of numbers, or of codes for their texts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.tables.file import NESTED, TableFile, class_name
from torchbed.utils.errors import warn_once
from torchbed.utils.text import printable

Decimal = Literal["point", "comma"]

# These mean "missing" among numbers. Among texts they may be meant: NA is Namibia too.
NO_NUMBER = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "--", ".")
NO_TEXT = ("", "n/a", "#n/a", "<na>", "nan", "null")


def _reading(mark: str, other: str) -> str:
    """SQL for the number in `cell`. The `other` mark, spaces or apostrophes may group thousands."""
    gap = f"[{other} ''\u2019\u00a0\u202f]"
    is_grouped = rf"regexp_full_match(trim(cell), '[-+]?[1-9]\d?\d?({gap}\d\d\d)+([{mark}]\d*)?')"
    plain = f"CASE WHEN NOT contains(cell, '{other}') THEN cell END"
    ungrouped = f"CASE WHEN {is_grouped} THEN regexp_replace(cell, '{gap}', '', 'g') END"
    numbers = (f"try_cast(replace({text}, '{mark}', '.') AS DOUBLE)" for text in (plain, ungrouped))
    return f"coalesce({', '.join(numbers)})"


_READ = {"point": _reading(".", ","), "comma": _reading(",", ".")}
_WHOLE = re.compile(r"-?\d+([.,]00?|\.0*)?")
_NUMERIC_TYPES = re.compile(r"u?(tiny|small|big|huge)?int(eger)?|float|double|decimal")


class Texts(NamedTuple):
    names: list[str]  # each once; "" for a missing one
    codes: np.ndarray  # each row's place in `names`

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.names))


class Cells:
    """Columns go by their place in the file. Rows that are wholly empty are left out."""

    def __init__(
        self,
        file: TableFile,
        decimal: Decimal | None,
        missing: Sequence[str | float],
        holds_texts: Sequence[int],  # columns in which 1,2 says nothing about the decimal mark
        usual_mark: str | None = None,  # the training file's, for a file that doesn't show its own
    ) -> None:
        self.file, self.decimal = file, decimal
        self.holds_texts, self.usual_mark = holds_texts, usual_mark
        self.missing = [str(text).strip().lower() for text in missing]
        filled = (f"nullif(trim(c{n}::TEXT), '')" for n in range(len(file.names)))
        is_filled = self._fetch(f"SELECT coalesce({', '.join(filled)}) IS NOT NULL FROM cells")
        self.kept = np.flatnonzero(is_filled)
        if not len(self.kept):
            raise UsageError(f"{printable(file.path)} has no rows.")
        self._first_failure = cache(self._find_failure)

    @property
    def rows(self) -> np.ndarray:
        """Their numbers in the file."""
        return self.kept + self.file.first_row

    @property
    def mark(self) -> str | None:
        """The file's decimal mark, if it shows one."""
        if self.decimal or len(self._marks_in_use) == 1:
            return self.decimal or next(iter(self._marks_in_use))
        return None if self.file.separator else "point"

    def name(self, column: int) -> str:
        return self.file.names[column].strip() or f"column {column + 1}"

    def is_nested(self, column: int) -> bool:
        return self.file.types[column].id in NESTED

    def as_written(self, column: int) -> np.ndarray:
        return self._fetch(f"SELECT coalesce(c{column}::TEXT, '') FROM cells")[self.kept]

    def texts(self, column: int) -> Texts:
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(x, len(places)) for x in self.as_written(column)])
        merged: dict[str, int] = {}
        renumbered = [merged.setdefault(self._clean(text), len(merged)) for text in places]
        self._warn_of_merged(column, places)
        return Texts(list(merged), np.array(renumbered)[codes])

    def has_numbers(self, column: int) -> bool:
        """Whether each cell is a number or missing."""
        return self._is_typed(column) or bool(self._fitting_marks(column))

    def numbers(self, column: int, advice: str) -> np.ndarray:
        """With NaN for a missing one. `advice` goes into the error about any other cell."""
        if self._is_typed(column):
            values = self._fetch(f"SELECT coalesce(c{column}::DOUBLE, 'nan') FROM cells")[self.kept]
        elif marks := self._fitting_marks(column):
            values = self._read(column, marks[0] if len(marks) == 1 else self._choose(column))
        else:
            raise self.not_a_number(column, advice)
        for text in self.missing:  # such as -999, also where it is written -999.0
            with suppress(ValueError):
                values[values == float(text)] = np.nan
        if len(infinite := self.rows[np.isinf(values)]):
            raise self._refuse(
                column, infinite[0], "is infinite. Mend it, or set data.missing=[inf]"
            )
        return values

    def not_a_number(self, column: int, advice: str) -> UsageError:
        failures = [self._first_failure(column, mark) for mark in self._marks]
        row, cell = max(filter(None, failures))  # under the mark that reads furthest
        if re.fullmatch(r"[-+]?\d*[.,]\d+", cell):
            reason = f"is {cell}, with another decimal mark than the rest, or than data.decimal."
            return self._refuse(column, row, f"{reason} Make them agree")
        text = cell if len(cell) <= 40 else f"{cell[:40]}..."
        return self._refuse(
            column,
            row,
            f'is "{text}", which is no number. Leave a bare number, or if it means that there is '
            f"none, add it to data.missing. {advice}".removesuffix(". "),
        )

    @property
    def _marks(self) -> list[str]:
        return [self.decimal] if self.decimal else ["point", "comma"]

    def _is_typed(self, column: int) -> bool:
        return bool(_NUMERIC_TYPES.fullmatch(self.file.types[column].id))

    def _fitting_marks(self, column: int) -> list[str]:
        return [mark for mark in self._marks if not self._first_failure(column, mark)]

    def _choose(self, column: int) -> str:
        """Both marks read the column. That matters for a cell like 1,234."""
        unclear = self._first(column, f"regexp_matches(cell, '[.,]') AND {_READ['point']} NOTNULL")
        if not unclear:
            return "point"
        likely = "comma" if self.file.separator == ";" else "point"
        if self.mark or (likely == self.usual_mark and not self._marks_in_use):
            return self.mark or likely
        row, cell = unclear
        raise self._refuse(
            column,
            row,
            f"is {cell}, in which the mark may stand before decimals or between thousands. Say "
            "which is the decimal mark: data.decimal=point or data.decimal=comma",
        )

    @cached_property
    def _marks_in_use(self) -> set[str]:
        """Those of the columns that only one mark reads."""
        found = {}
        for column in range(len(self.file.names)):
            if column in self.holds_texts or self.is_nested(column) or self._is_typed(column):
                continue
            if len(marks := self._fitting_marks(column)) == 1:
                found[marks[0]] = printable(self.name(column))
        if len(found) > 1:
            warn_once(
                f"{found['comma']} is read with a decimal comma, and {found['point']} with a "
                "point. If one holds lists or codes, name it in data.categorical."
            )
        return set(found)

    def _read(self, column: int, mark: str) -> np.ndarray:
        query = f"SELECT coalesce({_READ[mark]}, 'nan') FROM {_as_cell(column)}"
        return self._fetch(query)[self.kept]

    def _find_failure(self, column: int, mark: str) -> tuple[int, str] | None:
        fails = f"CASE WHEN {_READ[mark]} ISNULL THEN NOT list_contains($1, lower(trim(cell))) END"
        return self._first(column, fails, [*NO_NUMBER, *self.missing])

    def _first(self, column: int, condition: str, *values: object) -> tuple[int, str] | None:
        """The first row for which it holds, with its cell."""
        query = f"SELECT place, trim(cell) FROM {_as_cell(column)} WHERE {condition} LIMIT 1"
        found = self.file.database.execute(query, values).fetchone()
        return found and (found[0] + self.file.first_row, found[1])

    def _fetch(self, query: str) -> np.ndarray:
        (values,) = self.file.database.execute(query).fetchnumpy().values()
        return values

    def _clean(self, text: str) -> str:
        text = unicodedata.normalize("NFC", text.strip())
        if text.lower() in NO_TEXT or text.lower() in self.missing:
            return ""
        is_decimal = "," in text and re.fullmatch(r"-?\d+,\d\d?", text)
        return class_name(text.replace(",", ".") if is_decimal else text)

    def _warn_of_merged(self, column: int, texts: Iterable[str]) -> None:
        """1 and 1.0 are one category, as formats differ in that. Some codes tell them apart."""
        spellings: dict[str, str] = {}
        for text in filter(_WHOLE.fullmatch, map(str.strip, texts)):
            if (first := spellings.setdefault(self._clean(text), text)) != text:
                both = printable(f"In {self.name(column)}, {first} and {text}")
                warn_once(f"{both} count as one. If they differ, put a letter before each.")
                return

    def _refuse(self, column: int, row: int, reason: str) -> UsageError:
        where = f"In row {row} of {self.file.path}, {self.name(column)}"
        return UsageError(printable(f"{where} {reason}."))


def _as_cell(column: int) -> str:
    cell = f"replace(coalesce(c{column}::TEXT, ''), '\N{MINUS SIGN}', '-')"
    return f"(SELECT rowid AS place, {cell} AS cell FROM cells)"
