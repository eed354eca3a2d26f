"""Users' text in terminals and spreadsheets."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def decode(raw: bytes, encoding: str | None = None) -> str:
    """The same string for any byte-order mark and any line ends."""
    encoding = encoding or next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    return raw.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(value: object) -> str:
    """Spells out the characters that would steer a terminal or break a line."""
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in str(value)
    )


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, with a rule under the first row."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    )


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows
    )
    return buffer.getvalue()


def _is_formula(cell: object) -> bool:
    if not isinstance(cell, str) or re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", cell):
        return False
    return cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def show(value: object) -> str:
    """A value as it is typed."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)
