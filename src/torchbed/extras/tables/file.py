"""A CSV, TSV, JSON Lines or Parquet file, read by DuckDB."""

import csv
import glob
import io
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.text.data import read_text
from torchbed.utils.errors import missing_packages, suggest
from torchbed.utils.text import list_some, printable

try:
    import duckdb
except ImportError:
    raise missing_packages("tables") from None

log = logging.getLogger(__name__)

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
NESTED = ("list", "array", "struct", "map", "blob")  # DuckDB's types that are not one value
SEARCHED_LINES = 50  # for the header
SEPARATORS = "\t;,|"  # in a tie the first counts: a name may hold a comma
NO_SEPARATOR = "\x1f"  # for a single column, whose texts may hold any of the others


class Dialect(NamedTuple):
    """How a CSV file was saved. The fields are keys of `data`."""

    encoding: str | None = None
    skip_rows: int | None = 0
    quoted: bool = True


class TableFile:
    """The cells of a CSV or JSON Lines file stay text: DuckDB would make a number of 007.

    `database` has them as the table `cells`, with the columns `c0`, `c1` and so on.
    Where `dialect.skip_rows` is None, the header is the first line that has a name of `expected`.
    """

    def __init__(
        self,
        path: str | Path,
        dialect: Dialect = Dialect(),  # noqa: B008
        expected: Sequence[str] = (),
    ) -> None:
        self.path, self.dialect, self._expected = Path(path), dialect, expected
        self.first_row = 1  # as the user's editor counts
        self.separator = ""  # of a CSV file
        self._advice = ""  # for a column that is missing
        # Without this, a query may download an extension.
        self.database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.database.execute("SET enable_progress_bar = false")
        try:
            self.names, relation = self._open(self.database)
            self.types = relation.types
            numbered = (f"#{n + 1} AS c{n}" for n in range(len(self.names)))
            relation.project(", ".join(numbered)).create("cells")
        except duckdb.Error as error:
            raise UsageError(printable(f"{path} can't be read: {_reason(error)}")) from None

    @cached_property
    def rows(self) -> list[tuple[Any, ...]]:
        return self.database.table("cells").fetchall()

    def has(self, name: str) -> bool:
        return bool(self.find(name))

    def texts(self, name: str, key: str) -> dict[int, str]:
        """A column's cells by row number, without the rows that are wholly empty."""
        column = self.column(name, key)
        cells = {
            number: "" if row[column] is None else str(row[column])
            for number, row in enumerate(self.rows, self.first_row)
            if any(cell is not None and str(cell).strip() for cell in row)
        }
        merged = [str(number) for number, text in cells.items() if "\n" in text and "\t" in text]
        if merged and self.separator == "\t":
            log.warning(
                "In %s, row %s has lines and tabs between quotes. If those are further rows, and "
                "the quotes plain text, set data.quoted=false.",
                printable(self.path),
                list_some(merged),
            )
        return cells

    def times(self, name: str, places: Any) -> np.ndarray:
        """A column of numbers or of dates, as numbers in its order, for the rows at `places`."""
        cell = f"trim(c{self.column(name, 'data.time')}::TEXT)"
        # Other spellings don't say which is the day, and DuckDB would take 04/03/01 as the year 4.
        date = rf"regexp_replace({cell}, '^(\d{{4}}-\d\d)$', '\1-01')"
        seconds = f"epoch(try_cast({date} AS TIMESTAMPTZ))"
        readings = rf"CASE WHEN regexp_matches({cell}, '^\d{{4}}[-/]') THEN {seconds} END"
        self.database.execute("SET TimeZone = 'UTC'")
        failures = []
        for reading in (f"try_cast({cell} AS DOUBLE)", readings):
            query = f"SELECT coalesce({reading}, 'nan') AS time FROM cells"
            times = self.database.execute(query).fetchnumpy()["time"][places]
            if np.isfinite(times).all():
                return times
            failures.append(np.asarray(places)[~np.isfinite(times)])
        place = int(min(failures, key=len)[0])
        text = self.database.execute(f"SELECT {cell} FROM cells WHERE rowid = {place}").fetchall()
        raise UsageError(
            printable(
                f"data.time={name} is {text[0][0] or 'empty'} in row {place + self.first_row} of "
                f"{self.path}. Give each row a number, or each a date like 2024-03-01 or "
                "2024-03-01 14:30."
            )
        )

    def column(self, name: str, key: str) -> int:
        """The place of the column that the config's `key` names."""
        found, subject = self.find(name), printable(f"{key}={name}: {self.path}")
        if not found:
            advice = printable(f"{suggest(name, filter(None, self.names))} {self._advice}")
            raise UsageError(f"{subject} has no column so named. {advice}")
        if len(found) > 1:
            raise UsageError(f"{subject} has {len(found)} columns so named. Rename one.")
        if (kind := self.types[found[0]].id) in NESTED:
            raise UsageError(f"{subject} holds a {kind} there. Make it text.")
        return found[0]

    def find(self, name: str) -> list[int]:
        """Letter case counts only where it tells columns apart."""
        exact = [n for n, own in enumerate(self.names) if own.strip() == name.strip()]
        return exact or [n for n, own in enumerate(self.names) if _folded(own) == _folded(name)]

    def _open(self, database: Any) -> tuple[list[str], Any]:
        ending = self.path.suffix.lower()
        if ending in (".parquet", ".pq"):
            relation = database.read_parquet(glob.escape(str(self.path)))  # it takes a pattern
            return relation.columns, relation
        if ending not in (*JSON_ENDINGS, ".csv", ".tsv", ".txt"):
            raise UsageError(f"{self.path} is no .csv, .tsv, .jsonl or .parquet. Save it as one.")
        if not (text := read_text(self.path, self.dialect.encoding)).strip():
            raise UsageError(f"{self.path} is empty.")
        return (self._open_json if ending in JSON_ENDINGS else self._open_csv)(database, text)

    def _open_json(self, database: Any, text: str) -> tuple[list[str], Any]:
        content = text.encode()
        # Or rows with many keys would count as one column of maps.
        guessed = database.read_json(
            io.BytesIO(content),
            sample_size=-1,
            map_inference_threshold=-1,
            field_appearance_threshold=0.0,
        )
        types = [str(kind) if kind.id in ("list", "struct") else "TEXT" for kind in guessed.types]
        columns = dict(zip(guessed.columns, types, strict=True))
        return guessed.columns, database.read_json(io.BytesIO(content), columns=columns)

    def _open_csv(self, database: Any, text: str) -> tuple[list[str], Any]:
        """Nothing is left to DuckDB's detection, which drops rows to make a wrong guess fit."""
        if re.search(r"\n +\r?(\n|$)", text):  # DuckDB takes a line of spaces for a short row
            text = re.sub(r'(?m)("[^"]*")|^ +(?=\r?$)', r"\1", text)
        content = io.BytesIO(text.encode())
        if (skipped := self.dialect.skip_rows) is None:
            skipped = self._find_header([x.decode() for x in islice(content, SEARCHED_LINES)])
            content.seek(0)
        separator, names = _split_header(next(islice(content, skipped, None), b"").decode())
        content.seek(0)
        self.first_row, self.separator = skipped + 2, separator
        self._advice = "If lines stand above the header, set data.skip_rows."
        if separator == NO_SEPARATOR and " " in names[0].strip():
            self._advice += " Commas, semicolons or tabs must part the columns, and not spaces."
        quote = '"' if self.dialect.quoted else ""
        relation = database.read_csv(
            content,
            auto_detect=False,
            header=False,
            skiprows=skipped + 1,
            columns={f"column{n}": "TEXT" for n in range(len(names))},
            sep=separator,
            quotechar=quote,
            escapechar=quote,
        )
        return names, relation

    def _find_header(self, lines: list[str]) -> int:
        """Of the lines with most expected names, the first with most cells. A title has few."""
        expected = set(map(_folded, self._expected))
        scores = []
        for line in lines:
            names = [_folded(name) for name in _split_header(line)[1] if name.strip()]
            found = len(expected.intersection(names))
            scores.append((found, len(names) if found else 0))
        if place := scores.index(max(scores)):
            log.info("Line %d of %s is taken as the header.", place + 1, printable(self.path))
        return place


def class_name(label: str) -> str:
    """One name for 1 and 1.0, and for true, True and TRUE, as formats differ in those."""
    label = label.strip()
    whole, _, decimals = label.partition(".")
    if whole.removeprefix("-").isdecimal() and not decimals.strip("0"):
        return whole
    return label.lower() if label.lower() in ("true", "false") else label


def warn_of_twins(classes: Iterable[str]) -> None:
    by_letters: dict[str, str] = {}
    for name in classes:
        if (other := by_letters.setdefault(name.casefold().rstrip("."), name)) != name:
            both = printable(f"{other} and {name}")
            log.warning("%s count as two classes. If they are one, spell them alike.", both)


def _split_header(line: str) -> tuple[str, list[str]]:
    """The separator, which is the most frequent one outside quotes, and the names."""
    bare = re.sub(r'"[^"]*"', "", line)
    separator = max(NO_SEPARATOR + SEPARATORS, key=bare.count)
    try:
        names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a very long cell, which no header has
        names = []
    return separator, names or [""]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _reason(error: Exception) -> str:
    """DuckDB's message, without its own name for the file and its advice for SQL."""
    text = re.sub(r"""( in)?( file)? ['"]DUCKDB_INTERNAL\S+['"]""", "", str(error))
    if not (line := re.search(r"CSV Error on Line: (\d+)", text)):
        first_line = text.partition("\n")[0].partition("Error: ")[2].strip()
        return f"{first_line} Mend it, or save it anew."
    if counts := re.search(r"Number of Columns: (\d+) Found: (\d+)", text):
        return (
            f"row {line[1]} has {counts[2]} cells, and the header {counts[1]}. Put a text that "
            "holds the separator in quotes, and remove notes below the table. If lines stand above "
            "the header, set data.skip_rows."
        )
    return (
        f"row {line[1]} has a quote that doesn't end with its cell, or is over 2 MB long. If "
        "quotes in this file are plain text, set data.quoted=false."
    )
