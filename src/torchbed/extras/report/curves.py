"""The curves: each configuration's mean, with a band of one standard deviation over seeds."""

from pathlib import Path
from typing import Any

import numpy as np

from torchbed.extras.plots.figures import COLOURS, GREY, drawing, tidy
from torchbed.extras.report.formats import brief
from torchbed.extras.report.style import Style
from torchbed.extras.report.table import Row, Table
from torchbed.utils.text import printable


def draw_curves(table: Table, path: Path, style: Style | None = None) -> None:
    """With a `style`, the figure is made for the width of a page, and shows no ranks."""
    metrics = list(dict.fromkeys([table.metric or "train/loss", "train/loss"]))
    with drawing(path, (10, 5) if style else (12.8, 7.2)) as figure:
        legend: dict[str, Any] = {}
        for axes, metric in zip(
            figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
        ):
            legend |= _draw_panel(axes, table, metric, style)
        if legend and table.keys:
            labels = sorted(legend, key=lambda label: label.startswith("the other"))
            room = 85 if style else 110  # characters
            columns = 1 if len(labels) < 3 else max(1, min(3, room // (max(map(len, labels)) + 1)))
            handles = [legend[label] for label in labels]
            place: Any = "outside lower center"
            figure.legend(handles, labels, loc=place, ncols=columns, frameon=False, fontsize=13)


def _draw_panel(axes: Any, table: Table, metric: str, style: Style | None) -> dict[str, Any]:
    """Colours the best configurations, and returns their lines under their labels."""
    lines, leading = {}, []
    for rank, row in enumerate(table.rows):
        if (curve := _pooled(row, metric)) is None:
            continue
        steps, mean, spread = curve
        is_named = rank < len(COLOURS)
        colour = COLOURS[rank] if is_named else GREY
        (line,) = axes.plot(
            steps,
            mean,
            "-" if row.finished else "--",
            color=colour,
            linewidth=2.4 if is_named else 1,
            marker="o" if len(steps) == 1 else None,
            zorder=20 - rank if is_named else 2,
        )
        if spread.any():
            opacity = 0.16 if is_named else 0.1
            axes.fill_between(
                steps, mean - spread, mean + spread, color=colour, alpha=opacity, lw=0
            )
        others = f"the other {len(table.rows) - len(COLOURS)}"
        label = style.name_row(table, row) if style else _label(table, row)
        lines[printable(label) if is_named else others] = line
        if is_named:
            leading += [*(mean - spread), *(mean + spread)]
    finite = [value for value in leading if np.isfinite(value)]
    if len(table.rows) > len(COLOURS) and finite and (span := np.ptp(finite)):
        axes.set_ylim(min(finite) - 0.05 * span, max(finite) + 0.05 * span)  # not the worst's range
    if not lines:
        axes.text(0.5, 0.5, "not in metrics.csv", ha="center", transform=axes.transAxes)
    axes.set(xlabel="step", title=printable(style.text(metric) if style else metric))
    tidy(axes)
    return lines


def _pooled(row: Row, metric: str) -> tuple[Any, Any, Any] | None:
    """Over the steps that all finished seeds reached; with none finished, one run as it stands."""
    curves = [curve for run in row.finished or row.runs[:1] if (curve := run.curve(metric))]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    if not steps:
        return None
    values = np.array([[curve[step] for step in steps] for curve in curves])
    return steps, values.mean(0), values.std(0, ddof=1) if curves[1:] else np.zeros(len(steps))


def _label(table: Table, row: Row) -> str:
    last_parts = [column.rpartition(".")[2] for column in table.columns]
    names = last_parts if len(set(last_parts)) == len(last_parts) else table.columns
    pairs = zip(names, table.values(row), strict=True)
    parts = [f"{name}={brief(value)}" if value != "" else "" for name, value in pairs]
    # A long label ends where the columns so far tell all rows apart.
    while len(", ".join(parts)) > 50 and _tell_apart(table, len(parts) - 1):
        parts.pop()
    text = ", ".join(filter(None, parts))
    text = printable(f"{text[:90]}..." if text[90:] else text)
    if row.rank:
        return f"{row.rank}. {text}"
    return text if row.finished else f"{text} ({'pruned' if row.pruned else 'unfinished'})"


def _tell_apart(table: Table, columns: int) -> bool:
    return len({repr(table.values(row)[:columns]) for row in table.rows}) == len(table.rows)
