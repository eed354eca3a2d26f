"""Shows rich's tables in a terminal or a notebook, and as plain lines everywhere else."""

import logging
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console, RenderableType

from torchbed.utils.text import format_table, make_table

Rows = Sequence[Sequence[object]]

ERASE_LINE = "\x1b[K"


def in_notebook() -> bool:
    return Console().is_jupyter


def log_table(log: logging.Logger, rows: Rows) -> None:
    """Logs a table whose first row is its header. A handler finds the rows in `record.table`."""
    if in_notebook():
        Console().print(make_table(rows, box.SIMPLE_HEAD))
    else:
        log.info("\n%s", format_table(rows), extra={"table": rows})


def table_for_terminal(rows: Rows) -> str:
    """Wrapped to the terminal's width, unless that would break up words and numbers."""
    table, console = make_table(rows, box.SIMPLE_HEAD), _console()
    if console.measure(table, options=console.options.update_width(10**6)).minimum >= console.width:
        return format_table(rows)
    return for_terminal(table)


def for_terminal(renderable: RenderableType) -> str:
    """The text with its escape codes. It leaves the last column free, so that no line wraps."""
    console = _console()
    with console.capture() as captured:
        console.print(renderable, width=console.width - 1)
    return captured.get().rstrip("\n")


def _console() -> Console:
    return Console(file=sys.stdout, force_jupyter=False)
