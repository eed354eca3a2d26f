"""Fits a table to the terminal. The files have every column in full."""

import shutil
from collections import Counter
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torchbed.extras.report.evaluations import plain_name
from torchbed.extras.report.formats import Cells, side_by_side
from torchbed.utils.text import printable

PIPE_WIDTH = 120  # where there is no terminal, and COLUMNS isn't set
GAP = 2
ROOM_FOR_SETTINGS = 32
MOST_SETTINGS = 12  # of a row


def terminal_width() -> int:
    columns = shutil.get_terminal_size((PIPE_WIDTH, 0)).columns
    return max(columns - 2, 20)  # rich leaves two columns free


def fit(settings: Cells, results: Cells, droppable: range) -> tuple[Cells, list[str]]:
    """Returns the two side by side, with notes on what had to give way.

    The settings become one column, and then the `droppable` results go, from the last. A test
    score goes only if even a line of its own for each number leaves no room for it.
    """
    if _width(joined := side_by_side(settings, results)) <= terminal_width():
        return joined, []
    folded, usual = _folded(settings)
    notes = [f"Where a row doesn't name them: {' '.join(usual)}"] if usual else []
    room, titles, dropped = terminal_width() - GAP, results[0], []
    ranked = titles[0].partition("/")[2]

    def importance(title: str) -> tuple[bool, bool]:
        return _is_test(title), _is_test(title) and plain_name(title) == f"test/{ranked}"

    for title in sorted((titles[column] for column in reversed(droppable)), key=importance):
        width = _width(results) + min(_width(folded), ROOM_FOR_SETTINGS)
        if _is_test(title):
            width = sum(_narrowest(side_by_side(folded, results))) + GAP * (len(results[0]) - 1)
        if width > room:
            column = results[0].index(title)
            results = [row[:column] + row[column + 1 :] for row in results]
            dropped.append(title)
    if dropped:
        names = ", ".join(sorted(dropped, key=titles.index))
        notes.append(f"For lack of room, only the files have {names}.")
    return _wrapped(side_by_side(folded, results)), notes


def _is_test(title: str) -> bool:
    return title.startswith("test/")


def _wrapped(rows: Cells) -> Cells:
    """Narrows the widest columns until all fit, and breaks their cells between words."""
    widths, narrowest = _widths(rows), _narrowest(rows)
    while sum(widths) + GAP * (len(widths) - 1) > terminal_width() and widths != narrowest:
        narrowable = [column for column, width in enumerate(widths) if width > narrowest[column]]
        widths[max(narrowable, key=widths.__getitem__)] -= 1
    console = Console()

    def wrap(cell: str, width: int) -> list[str]:
        return [line.plain.rstrip() for line in Text(printable(cell)).wrap(console, width)]

    wrapped = [map(wrap, row, widths) for row in rows]
    return [list(line) for cells in wrapped for line in zip_longest(*cells, fillvalue="")]


def _narrowest(rows: Cells) -> list[int]:
    """Returns the width of each column's longest word, but of no endless one."""
    words = [[max(printable(cell).split(" "), key=cell_len) for cell in row] for row in rows]
    return [min(width, ROOM_FOR_SETTINGS) for width in _widths(words)]


def _folded(settings: Cells) -> tuple[Cells, list[str]]:
    """One column that says where each row departs from the rest, and what the rest have."""
    (keys, *rows), usual = settings, {}
    for key, column in zip(keys, zip(*rows, strict=True), strict=True):
        value, count = Counter(column).most_common(1)[0]
        if count > len(rows) / 2:
            usual[key] = value
    last_parts = Counter(key.rpartition(".")[2] for key in keys)
    names = {key: last if last_parts[last := key.rpartition(".")[2]] == 1 else key for key in keys}

    counts = Counter(pair for row in rows for pair in zip(keys, row, strict=True))

    def spelt(pairs: list[tuple[str, str]]) -> list[str]:
        """Of many, the first, which are the options, and then the rarest."""
        pairs = [(key, value) for key, value in pairs if value]
        rarest = sorted(pairs[MOST_SETTINGS // 2 :], key=counts.__getitem__)
        hidden = rarest[MOST_SETTINGS // 2 :]
        words = [f"{names[key]}={value}" for key, value in pairs if (key, value) not in hidden]
        return [*words, f"and {len(hidden)} more"] if hidden else words

    own = [[(k, x) for k, x in zip(keys, row, strict=True) if x != usual.get(k)] for row in rows]
    texts = [[" ".join(spelt(pairs)) or "-"] for pairs in own]
    return [["settings"], *texts], spelt(list(usual.items()))


def _widths(rows: Cells) -> list[int]:
    return [max(cell_len(printable(x)) for x in column) for column in zip(*rows, strict=True)]


def _width(rows: Cells) -> int:
    return sum(width + GAP for width in _widths(rows)) - GAP
