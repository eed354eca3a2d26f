"""`--list`: one entry for each run, the newest last."""

import math
from textwrap import TextWrapper

from torchbed.app.commands import short_path
from torchbed.extras.report.formats import number_style
from torchbed.extras.report.layout import terminal_width
from torchbed.extras.report.runs import RunSummary
from torchbed.utils.text import format_table, printable

HEADER = ["date", "name", "status", "score"]
INDENT = "    "


def by_date(runs: list[RunSummary]) -> list[RunSummary]:
    return sorted(runs, key=lambda run: run.started)


def as_text(runs: list[RunSummary]) -> str:
    """A row of a table for each run, and below it, at the full width, its overrides and folder."""
    runs = by_date(runs)
    header, rule, *rows = format_table([HEADER, *map(_row, runs)]).split("\n")
    lines = [header, rule]
    below = TextWrapper(
        terminal_width(), INDENT, INDENT, break_long_words=False, break_on_hyphens=False
    )
    for run, row in zip(runs, rows, strict=True):
        changes = run.settings.get("changes")
        later = [f"(had {each})" for each in changes] if isinstance(changes, list) else []
        lines.append(row)
        lines += below.wrap(printable(" ".join([*run.overrides, *later])))
        lines.append(INDENT + printable(short_path(run.folder)))
    return "\n".join(lines)


def _row(run: RunSummary) -> list[str]:
    date = f"{run.started.astimezone():%Y-%m-%d %H:%M}"
    return [date, str(run.settings.get("name", "")), run.status, _score(run)]


def _score(run: RunSummary) -> str:
    names = (run.result.get("optimized_metric"), "val/acc", "val/loss", "train/loss")
    name = next((name for name in names if name in run.metrics), None)
    if name is None or run.status != "finished":
        return "-"
    score = run.metrics[name]
    return f"{name} {score:{number_style(score)}}" if math.isfinite(score) else f"{name} nan"
