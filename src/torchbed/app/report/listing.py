"""`--list`: one entry for each run, the newest last."""

import math

from torchbed.app.report.formats import number_style
from torchbed.app.report.runs import RunSummary
from torchbed.app.run.commands import short_path


def by_date(runs: list[RunSummary]) -> list[RunSummary]:
    return sorted(runs, key=lambda run: run.started)


def entries(runs: list[RunSummary]) -> list[list[str]]:
    rows = [["date", "name", "status", "score", "overrides and folder"]]
    for run in by_date(runs):
        date, name = f"{run.started.astimezone():%Y-%m-%d %H:%M}", run.settings.get("name", "")
        changes = run.settings.get("changes")
        later = [f"(had {each})" for each in changes] if isinstance(changes, list) else []
        lines = [" ".join([*run.overrides, *later]), short_path(run.folder)]
        first, *rest = filter(None, lines)
        rows.append([date, str(name), run.status, _score(run), first])
        rows += [["", "", "", "", line] for line in rest]
    return rows


def _score(run: RunSummary) -> str:
    names = (run.result.get("optimized_metric"), "val/acc", "val/loss", "train/loss")
    name = next((name for name in names if name in run.metrics), None)
    if name is None or run.status != "finished":
        return "-"
    score = run.metrics[name]
    return f"{name} {score:{number_style(score)}}" if math.isfinite(score) else f"{name} nan"
