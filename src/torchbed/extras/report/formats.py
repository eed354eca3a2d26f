"""The table as text. Users' values stay text in each format."""

import re
from typing import Any

from tabulate import tabulate

from torchbed.extras.report.comparison import Numbers, doubt_about_the_best
from torchbed.extras.report.table import ENDINGS, Row, Table
from torchbed.utils.text import format_csv, printable, show

Cells = list[list[str]]  # the header, then the rows


def brief(value: Any) -> str:
    """Four digits of a number that a search drew. `summary.csv` has them all."""
    return f"{value:.4g}" if isinstance(value, float) and len(repr(value)) > 12 else show(value)


def number_style(number: float) -> str:
    return ".4f" if not number or 1e-3 <= abs(number) < 1e5 else ".3e"


def as_markdown(table: Table) -> str:
    return markdown(side_by_side(settings(table), results(table)), notes(table))


def markdown(cells: Cells, notes: list[str]) -> str:
    escaped = [list(map(_markdown, row)) for row in cells]
    table = tabulate(escaped, "firstrow", "github", disable_numparse=True)
    return "\n".join([table, "", *(f"- {_markdown(note)}" for note in notes), ""])


def as_csv(table: Table) -> str:
    scores = [f"{name}_{part}" for name in table.metrics for part in ("mean", "std")]
    rows: list[list[Any]] = [[*table.columns, *scores, "n", *ENDINGS]]
    for row in table.rows:
        numbers = [x for name in table.metrics for x in row.score(name) or (None, None)]
        counts = [len(row.finished), *(getattr(row, name) for name in ENDINGS)]
        rows.append([*map(show, table.values(row)), *numbers, *counts])
    return format_csv(rows)


def settings(table: Table, rows: list[Row] | None = None) -> Cells:
    """The header and the rows, as people read them."""
    return [table.columns, *(list(map(brief, table.values(row))) for row in rows or table.rows)]


def results(table: Table) -> Cells:
    counts = [name for name in ENDINGS if any(getattr(row, name) for row in table.rows)]
    body = [
        [
            *(score_text(row, name) for name in table.shown_metrics),
            str(len(row.finished)),
            *(str(getattr(row, name) or "") for name in counts),
        ]
        for row in table.rows
    ]
    return [[*table.shown_metrics, "n", *counts], *body]


def side_by_side(left: Cells, right: Cells) -> Cells:
    return [[*first, *second] for first, second in zip(left, right, strict=True)]


def score_text(row: Row, metric: str, numbers: Numbers | None = None) -> str:
    if (score := row.score(metric)) is None:
        return "-"
    scale, style = numbers or (1, number_style(score[0]))
    return " ± ".join(format(scale * number, style) for number in score if number is not None)


def notes(table: Table) -> list[str]:
    lines = table.notes()
    if table.metric:
        pooled = " and ".join(f"{key.rpartition('.')[2]}s" for key in table.pooled_over)
        spread = f"mean ± sample standard deviation over n {pooled}"
        lines.insert(0, f"Ranked by {table.metric}; {spread}.")
    if table.mixes_folds:
        lines.append("The rows differ in their folds, so their means don't compare.")
    if doubt := doubt_about_the_best(table):
        lines.append(doubt)
    return lines


def _markdown(text: str) -> str:
    # An underscore inside a word starts no emphasis, and keys are full of them.
    return re.sub(r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
