"""`summary.tex` and `comparison.tex`."""

import logging
import math
from copy import copy

from torchbed.extras.report import formats, latex
from torchbed.extras.report.comparison import Comparison, between
from torchbed.extras.report.evaluations import split_name
from torchbed.extras.report.formats import Cells
from torchbed.extras.report.style import Style
from torchbed.extras.report.table import ENDINGS, Row, Table
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)

ON_BOLD = (
    "Bold: a column's best mean, and each whose difference from it has 0 in its 95% interval, or "
    "too few seeds for one. A row isn't bold if a run of it didn't finish, or if no whole row "
    "scored the same samples."
)


def summary(table: Table, style: Style) -> str:
    style.check(table)
    metrics, notes = style.metrics(table) or table.shown_metrics, [*formats.notes(table), ON_BOLD]
    columns = []
    for metric in metrics:
        bold = best_rows(table, metric, mode) if (mode := style.mode(table, metric)) else []
        texts = (formats.score_text(row, metric, style.numbers(metric)) for row in table.rows)
        cells = zip(table.rows, map(latex.number, texts), strict=True)
        columns.append(
            [_tex(metric, style), *(rf"\textbf{{{x}}}" if row in bold else x for row, x in cells)]
        )
    if unknown := [metric for metric in metrics if not style.mode(table, metric)]:
        notes.append(f"For bold in {list_some(unknown)}, add --better METRIC=higher or =lower.")

    # Whatever the columns are, a reader has to see it if the rows differ in their runs.
    sizes = [len(row.finished) for row in table.rows]
    if not style.columns or "n" in style.columns or len(set(sizes)) > 1:
        columns.append([_tex("n", style), *map(str, sizes)])
    else:
        notes.append(f"n is {sizes[0]} in each row.")
    for name in ENDINGS:
        if any(counts := [getattr(row, name) for row in table.rows]):
            columns.append([_tex(name, style), *(str(count or "") for count in counts)])
    return _tabular(table, style, list(map(list, zip(*columns, strict=True))), notes)


def comparison(found: Comparison, style: Style) -> str:
    style.check(found.table)
    found = copy(found)
    found.metrics = style.metrics(found.table) or found.metrics
    header, *rows = found.results(style.numbers)
    cells = [[_tex(title, style) for title in header], *(list(map(latex.number, x)) for x in rows)]
    return _tabular(found.table, style, cells, found.notes())


def best_rows(table: Table, metric: str, mode: str) -> list[Row]:
    """Returns the best, and all that can't be told from it.

    Rows compete only with those that scored the same samples, so each data set has its own best.
    """
    scores = {row: row.score(metric) for row in table.rows if not row.missing}
    means = {row: score[0] for row, score in scores.items() if score and math.isfinite(score[0])}
    ranked, bold = sorted(means, key=means.__getitem__, reverse=mode == "max"), []
    for row in ranked:
        rivals = ((x, between(table, row, x, metric)) for x in ranked if x is not row)
        for rival, difference in rivals:
            if difference:
                if ranked.index(row) < ranked.index(rival) or not difference.is_clear:
                    bold.append(row)
                break
    return bold


def _tabular(table: Table, style: Style, results: Cells, notes: list[str]) -> str:
    names = [style.settings(table), *(style.values(table, row) for row in table.rows)]
    settings = [[_tex(name, style) for name in row] for row in names]
    used = {part for row in [*names, table.metrics] for x in row for part in (x, *split_name(x))}
    used |= {"n", "train/loss", "95% interval", "pairs", *ENDINGS}
    if unused := [name for name in style.labels | style.tex_labels if name not in used]:
        log.warning(
            "Nothing in the table is called %s, so that label goes unused.", list_some(unused)
        )
    return latex.tabular(formats.side_by_side(settings, results), len(names[0]), notes)


def _tex(name: str, style: Style) -> str:
    if name in style.tex_labels:
        return style.tex_labels[name]
    if name not in style.labels and (parts := split_name(name))[1]:
        return f"{_tex(parts[0], style)} ({_tex(parts[1], style)})"
    return latex.escape(style.labels.get(name, name))
