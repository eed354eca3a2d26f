"""A CSV, TSV, JSON Lines or Parquet file, read by DuckDB."""

import csv
import glob
import io
import logging
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from torchbed.data.text import read_text
from torchbed.engine import UsageError
from torchbed.utils.errors import missing_extra, suggest
from torchbed.utils.text import list_some, printable

try:
    import duckdb
except ImportError:
    raise missing_extra("tables") from None

log = logging.getLogger(__name__)

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"  # for a single column, whose texts may hold any of the others


class Dialect(NamedTuple):
    """How a CSV file was saved. The fields are keys of `data`."""

    encoding: str | None = None
    skip_rows: int = 0
    quoted: bool = True


class TableFile:
    """The cells of a CSV or JSON Lines file stay text: DuckDB would make a number of 007."""

    def __init__(self, path: str | Path, dialect: Dialect = Dialect()) -> None:  # noqa: B008
        self.path, self.dialect = Path(path), dialect
        self._first_row = 1  # as the user's editor counts
        self._separator = ""  # of a CSV file
        self._advice = ""  # for a column that is missing
        # Without this, a query may download an extension.
        database = duckdb.connect(config={"autoinstall_known_extensions": False})
        try:
            self.names, relation = self._open(database)
            self.types, self.rows = relation.types, relation.fetchall()
        except duckdb.Error as error:
            raise UsageError(printable(f"{path} can't be read: {_reason(error)}")) from None

    def has(self, name: str) -> bool:
        return bool(self._find(name))

    def texts(self, name: str, key: str) -> dict[int, str]:
        """A column's cells by row number, without the rows that are wholly empty."""
        column = self._column_of_texts(name, key)
        cells = {
            number: "" if row[column] is None else str(row[column])
            for number, row in enumerate(self.rows, self._first_row)
            if any(cell is not None and str(cell).strip() for cell in row)
        }
        merged = [str(number) for number, text in cells.items() if "\n" in text and "\t" in text]
        if merged and self._separator == "\t":
            log.warning(
                "In %s, row %s has lines and tabs between quotes. If those are further rows, and "
                "the quotes plain text, set data.quoted=false.",
                printable(self.path),
                list_some(merged),
            )
        return cells

    def _column_of_texts(self, name: str, key: str) -> int:
        found, subject = self._find(name), f"{key}={name}: {self.path}"
        if not found:
            advice = printable(f"{suggest(name, filter(None, self.names))} {self._advice}")
            raise UsageError(f"{subject} has no column so named. {advice}")
        if len(found) > 1:
            raise UsageError(f"{subject} has {len(found)} columns so named. Rename one.")
        if (kind := self.types[found[0]].id) in ("list", "array", "struct", "map", "blob"):
            raise UsageError(f"{subject} holds a {kind} there. Make it text.")
        return found[0]

    def _find(self, name: str) -> list[int]:
        return [n for n, own in enumerate(self.names) if own.strip().casefold() == name.casefold()]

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
        guessed = database.read_json(io.StringIO(text), sample_size=-1)
        types = [str(kind) if kind.id in ("list", "struct") else "TEXT" for kind in guessed.types]
        columns = dict(zip(guessed.columns, types, strict=True))
        return guessed.columns, database.read_json(io.StringIO(text), columns=columns)

    def _open_csv(self, database: Any, text: str) -> tuple[list[str], Any]:
        """Nothing is left to DuckDB's detection, which drops rows to make a wrong guess fit."""
        skipped = self.dialect.skip_rows
        header = next(islice(io.StringIO(text), skipped, None), "")
        separator = max(NO_SEPARATOR + SEPARATORS, key=header.count)
        names = next(csv.reader([header], delimiter=separator, skipinitialspace=True)) or [""]
        self._first_row, self._separator = skipped + 2, separator
        self._advice = "If lines stand above the header, set data.skip_rows."
        quote = '"' if self.dialect.quoted else ""
        relation = database.read_csv(
            io.StringIO(text),
            auto_detect=False,
            header=False,
            skiprows=skipped + 1,
            columns={f"column{n}": "TEXT" for n in range(len(names))},
            sep=separator,
            quotechar=quote,
            escapechar=quote,
        )
        return names, relation


def _reason(error: Exception) -> str:
    """DuckDB's message, without its own name for the file and its advice for SQL."""
    text = re.sub(r"""( in)?( file)? ['"]DUCKDB_INTERNAL\S+['"]""", "", str(error))
    if not (line := re.search(r"CSV Error on Line: (\d+)", text)):
        first_line = text.partition("\n")[0].partition("Error: ")[2].strip()
        return f"{first_line} Mend it, or save it anew."
    if counts := re.search(r"Number of Columns: (\d+) Found: (\d+)", text):
        return (
            f"row {line[1]} has {counts[2]} cells, and the header {counts[1]}. Put a text that "
            "holds the separator in quotes. If lines stand above the header, set data.skip_rows."
        )
    return (
        f"row {line[1]} has a quote that doesn't end with its cell, or is over 2 MB long. If "
        "quotes in this file are plain text, set data.quoted=false."
    )
