"""Shows rich's tables in a terminal or a notebook, and as plain lines everywhere else."""

import logging
import re
import shutil
import sys
import textwrap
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


def wrap_lines(text: str) -> str:
    """Breaks lines between words, since the terminal would break them inside numbers.

    An indented line is a command to copy, and stays whole. Two spaces part a line's fields, as in
    "step 20  loss 0.1", and such a line breaks only there if it can.
    """
    width, lines = shutil.get_terminal_size().columns - 1, []
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for line in text.split("\n"):
        if "  " in line and max(map(len, line.split("  "))) <= width:
            line = re.sub(r"(?<=\S) (?=\S)", "\0", line)
        lines.append(line if line.startswith(" ") else wrapper.fill(line))
    return "\n".join(lines).replace("\0", " ")


def for_terminal(renderable: RenderableType) -> str:
    """The text with its escape codes. It leaves the last column free, so that no line wraps."""
    console = _console()
    with console.capture() as captured:
        console.print(renderable, width=console.width - 1)
    return captured.get().rstrip("\n")


def _console() -> Console:
    return Console(file=sys.stdout, force_jupyter=False)
