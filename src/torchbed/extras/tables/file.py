"""A CSV, TSV, JSON Lines or Parquet file. DuckDB parses it, and hands over Arrow's columns."""

import csv
import glob
import io
import logging
import re
import unicodedata
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.text.data import read_text
from torchbed.utils.errors import missing_packages, suggest
from torchbed.utils.text import printable

try:
    import duckdb
    import pyarrow as pa
    import pyarrow.compute as pc
except ImportError:
    raise missing_packages("tables") from None

log = logging.getLogger(__name__)

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
NESTED = ("list", "array", "struct", "map", "blob")  # DuckDB's types that are not one value
NUMERIC = re.compile(r"u?(tiny|small|big|huge)?int(eger)?|float|double|decimal")
SEARCHED_LINES = 50  # for the header
SEPARATORS = "\t;,|"  # In a tie the first counts, since a name may hold a comma.
NO_SEPARATOR = "\x1f"  # for a single column, whose texts may hold any of the others
# A query must not download an extension, and a column may have more than 2 GB of text.
SETTINGS = {"autoinstall_known_extensions": False, "arrow_large_buffer_size": True}


class Dialect(NamedTuple):
    """How a CSV file was saved. The fields are keys of `data`."""

    encoding: str | None = None
    skip_rows: int | None = 0
    quoted: bool = True
    header: bool | None = None


class TableFile:
    """`columns` holds every cell as text, so that 007 stays 007. Empty rows are left out.

    Where `dialect.skip_rows` is None, the header is the first line that has a name of `expected`.
    """

    def __init__(self, path: str | Path, dialect: Dialect, expected: Sequence[str] = ()) -> None:
        self.path, self.dialect, self._expected = Path(path), dialect, expected
        self._pattern = glob.escape(str(self.path.absolute()))  # DuckDB takes a path as a pattern.
        self.first_row = 1  # as the user's editor counts
        self.separator = ""  # of a CSV file
        self.nested: set[int] = set()  # These columns hold lists or records, as JSON.
        self._advice = ""  # for a column that is missing
        try:
            with duckdb.connect(config=SETTINGS) as database:
                database.execute("SET enable_progress_bar = false")
                names, relation = self._open(database)
                kinds = dict(enumerate(kind.id for kind in relation.types))
                typed = [n for n, kind in kinds.items() if NUMERIC.fullmatch(kind)]
                self.nested |= {n for n, kind in kinds.items() if kind in NESTED}
                table = _as_arrow(relation, typed)
        except duckdb.Error as error:
            raise UsageError(printable(f"{path} can't be read: {_reason(error)}")) from None
        is_filled = _filled_rows(table.columns[: len(names)])
        if not is_filled.any():
            raise UsageError(f"{printable(path)} has no rows.")
        columns = (table if is_filled.all() else table.filter(is_filled)).columns
        self.row_numbers = np.flatnonzero(is_filled) + self.first_row
        self.columns = columns[: len(names)]
        # A Parquet file has columns that are numbers already.
        self.numbers = {n: x.to_numpy() for n, x in zip(typed, columns[len(names) :], strict=True)}
        self.rename(names)

    def rename(self, names: list[str]) -> None:
        self.names = [name.strip() for name in names]
        self._by_letters: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            self._by_letters.setdefault(_folded(name), []).append(column)

    def name(self, column: int) -> str:
        return self.names[column] or f"column {column + 1}"

    def cell(self, column: int, row: int) -> str:
        return (self.columns[column][row].as_py() or "").strip()

    def texts(self, column: int) -> np.ndarray:
        return self.columns[column].fill_null("").to_numpy()

    def column(self, name: str, key: str, may_nest: bool = False) -> int:
        """The index of the column that the config's `key` names."""
        found, subject = self.find(name), printable(f"{key}={name}: {self.path}")
        if not found:
            advice = printable(f"{suggest(name, filter(None, self.names))} {self._advice}")
            raise UsageError(f"{subject} has no column so named. {advice}")
        if len(found) > 1:
            raise UsageError(f"{subject} has {len(found)} columns so named. Rename one.")
        if found[0] in self.nested and not may_nest:
            raise UsageError(f"{subject} holds lists or records there. Make them text.")
        return found[0]

    def find(self, name: str) -> list[int]:
        """Letter case counts only where it tells columns apart."""
        alike = self._by_letters.get(_folded(name), [])
        return [column for column in alike if self.names[column] == name.strip()] or alike

    def refuse_doubtful_header(self, name: str, key: str) -> None:
        """A name proves that its line is a header, unless it is a number or one of the values."""
        if not self.separator or self.dialect.header is not None:
            return
        is_value = any(pc.any(pc.equal(self.columns[n], name)).as_py() for n in self.find(name))
        if is_value or re.fullmatch(r"[-\d.,]+", name):
            raise UsageError(
                f"{key}={name} doesn't show whether {printable(self.path)} has a header. If it has "
                "none, set data.header=false: the columns are then called 0, 1, 2 and so on. If it "
                f"has one that names a column {name}, set data.header=true."
            )

    def _open(self, database: Any) -> tuple[list[str], Any]:
        ending = self.path.suffix.lower()
        if ending in (".parquet", ".pq"):
            relation = database.read_parquet(self._pattern)
            return relation.columns, relation
        if ending not in (*JSON_ENDINGS, ".csv", ".tsv", ".txt", ".data"):
            raise UsageError(f"{self.path} is no .csv, .tsv, .jsonl or .parquet. Save it as one.")
        if not (text := read_text(self.path, self.dialect.encoding)) or text.isspace():
            raise UsageError(f"{self.path} is empty.")
        return (self._open_json if ending in JSON_ENDINGS else self._open_csv)(database, text)

    def _open_json(self, database: Any, text: str) -> tuple[list[str], Any]:
        # Or rows with many keys would count as one column of maps.
        guessed = database.read_json(
            self._source(text),
            hive_partitioning=False,
            sample_size=-1,
            map_inference_threshold=-1,
            field_appearance_threshold=0.0,
        )
        self.nested = {n for n, kind in enumerate(guessed.types) if kind.id in NESTED}
        columns = dict.fromkeys(guessed.columns, "TEXT")
        return guessed.columns, database.read_json(
            self._source(text), columns=columns, hive_partitioning=False
        )

    def _open_csv(self, database: Any, text: str) -> tuple[list[str], Any]:
        """Nothing is left to DuckDB's detection, which drops rows to make a wrong guess fit."""
        if re.search(r"\n +(\n|$)", text):  # DuckDB takes a line of spaces for a short row.
            text = re.sub(r'(?m)("[^"]*")|^ +$', r"\1", text)
        has_header = self.dialect.header is not False
        lines = (line[0] for line in re.finditer(".*\n?", text))
        first = [*islice(lines, SEARCHED_LINES + (self.dialect.skip_rows or 0))]
        if (skipped := self.dialect.skip_rows) is None:
            skipped = self._find_header(first) if has_header else 0
        self.separator, names = _split_header("".join(first[skipped : skipped + 1]))
        self.first_row = skipped + has_header + 1
        self._advice = "If lines stand above the table, set data.skip_rows."
        if has_header:
            self._advice += " If it has no header, set data.header=false."
        if self.separator == NO_SEPARATOR and " " in names[0].strip():
            self._advice += " Commas, semicolons or tabs must part the columns, and not spaces."
        quote = '"' if self.dialect.quoted else ""
        relation = database.read_csv(
            self._source(text),
            auto_detect=False,
            hive_partitioning=False,
            header=False,
            skiprows=self.first_row - 1,
            columns={f"column{n}": "TEXT" for n in range(len(names))},
            sep=self.separator,
            quotechar=quote,
            escapechar=quote,
        )
        return (names if has_header else [str(n) for n in range(len(names))]), relation

    def _source(self, text: str) -> str | io.BytesIO:
        """DuckDB is faster on the file itself, which serves if decoding has changed nothing."""
        is_same = text.isascii() and len(text) == self.path.stat().st_size
        return self._pattern if is_same else io.BytesIO(text.encode())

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


def _as_arrow(relation: Any, typed: list[int]) -> pa.Table:
    """Each column as text, and then the `typed` ones again as numbers."""
    texts = [
        f"to_json(#{n})::TEXT" if kind.id in NESTED else f"#{n}::TEXT"
        for n, kind in enumerate(relation.types, 1)
    ]
    casts = enumerate([*texts, *(f"#{n + 1}::DOUBLE" for n in typed)])
    return relation.project(", ".join(f"{cast} AS c{n}" for n, cast in casts)).to_arrow_table()


def _filled_rows(columns: list[pa.ChunkedArray]) -> np.ndarray:
    is_filled = np.zeros(len(columns[0]), dtype=bool)
    for cells in columns:
        is_filled |= pc.not_equal(pc.utf8_trim_whitespace(cells), "").fill_null(False).to_numpy()
        if is_filled.all():
            break
    return is_filled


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
            f"row {line[1]} has {counts[2]} cells, and the first {counts[1]}. Put a text that "
            "holds the separator in quotes, and remove notes below the table. If lines stand above "
            "it, set data.skip_rows."
        )
    return (
        f"row {line[1]} has a quote that doesn't end with its cell, or is over 2 MB long. If "
        "quotes in this file are plain text, set data.quoted=false."
    )
