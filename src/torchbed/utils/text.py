"""Users' text in terminals and spreadsheets."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import yaml

if TYPE_CHECKING:
    from rich.box import Box
    from rich.table import Table


def printable(value: object) -> str:
    """Spells out the characters that would steer a terminal or break a line."""
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1]
        for char in str(value)
    )


def printable_lines(text: str) -> str:
    """Like `printable`, but it keeps line ends and tabs."""
    return re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text)


def redact(text: str, masks: Mapping[str, str]) -> str:
    """Replaces each secret with its mask."""
    for secret in sorted(masks, key=len, reverse=True):
        text = text.replace(secret, masks[secret])
    return text


def make_table(rows: Sequence[Sequence[object]], box: "Box") -> "Table":
    """A rich table with the first row as its header. No cell is read as markup."""
    from rich.table import Table  # imported late: `--help` needs no table
    from rich.text import Text

    header, *body = [[Text(printable(cell)) for cell in row] for row in rows]
    table = Table(box=box, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for title in header:
        table.add_column(title, overflow="fold")
    for row in body:
        table.add_row(*row)
    return table


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """The table as plain lines, for pipes and log files."""
    from rich.box import Box
    from rich.console import Console

    rule_under_header = Box("    \n" * 2 + " -- \n" + "    \n" * 5, ascii=True)
    text = io.StringIO()
    console = Console(file=text, width=10**6, force_terminal=False, force_jupyter=False)
    console.print(make_table(rows, rule_under_header))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows
    )
    return buffer.getvalue()


def _is_formula(cell: object) -> bool:
    if not isinstance(cell, str) or re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", cell):
        return False
    return cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))


def show(value: object) -> str:
    """A value as it is typed."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def list_some(names: Sequence[str], most: int = 3) -> str:
    """As in "a, b, c and 4 more"."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def as_yaml(content: object) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True)
