"""Each configuration against the best one, or against a baseline."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from torchbed.extras.report.evaluations import plain_name
from torchbed.extras.report.paired import Difference, difference
from torchbed.extras.report.selection import matching
from torchbed.extras.report.table import ENDINGS, Row, Table
from torchbed.extras.report.versions import have_same_split
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.text import format_csv, show

Numbers = tuple[float, str]  # a factor, and a format such as ".2f"


class Comparison:
    def __init__(
        self, table: Table, baseline: Sequence[str] = (), metric: str | None = None
    ) -> None:
        self.table, self.rows = table, table.rows
        if len(self.rows) < 2 or not (self.rows[0].finished and (metric or table.metric)):
            raise UsageError("A comparison needs finished, scored runs of two configurations.")
        names = {name for row in self.rows for run in row.finished for name in run.metrics}
        names |= set(map(plain_name, names))
        if metric and metric not in names:
            raise UsageError(f"No run has {metric}. {suggest(metric, sorted(names))}")
        on_test = str(table.metric).replace("val/", "test/", 1)
        asked = [metric] if metric else [str(table.metric), on_test]
        on_each_set = [name for name in table.metrics if plain_name(name) in asked]
        self.metrics = on_each_set or asked[:1]
        self.is_named = bool(baseline)
        self.baseline = self._find(baseline) if baseline else self.rows[0]

    def _find(self, conditions: Sequence[str]) -> Row:
        runs = matching([run for row in self.rows for run in row.finished], conditions)
        rows = [row for row in self.rows if any(run in runs for run in row.finished)]
        if len(rows) != 1:
            found = f"{len(rows)} configurations" if rows else "no finished configuration"
            advice = f"Name one by {', '.join(self.table.columns[:8])}, with a --baseline for each."
            raise UsageError(f"--baseline {' '.join(conditions)} fits {found}. {advice}")
        return rows[0]

    def of(self, row: Row) -> list[Difference | None]:
        return [between(self.table, row, self.baseline, metric) for metric in self.metrics]

    def results(self, numbers: Callable[[str], Numbers | None] = lambda _: None) -> list[list[str]]:
        """The header and the rows, without the settings. `numbers` gives a metric's format."""
        header = [title for name in self.metrics for title in (name, "95% interval")]
        counts = [name for name in ENDINGS if any(getattr(row, name) for row in self.rows)]
        body = []
        for row in self.rows:
            missing = [str(getattr(row, name) or "") for name in counts]
            if row is self.baseline:
                body.append([*["baseline", ""] * len(self.metrics), "", *missing])
                continue
            found = self.of(row)
            pairs = "" if found[0] is None else str(found[0].pairs or "unpaired")
            cells = map(_cells, found, map(numbers, self.metrics))
            body.append([*chain(*cells), pairs, *missing])
        return [[*header, "pairs", *counts], *body]

    def notes(self) -> list[str]:
        against = "the baseline" if self.is_named else f"the best by {self.table.metric}"
        if not self.is_named and any(row.missing for row in self.rows):
            against = "the first"
        paired_by = " and ".join(key.rpartition(".")[2] for key in self.table.pooled_over)
        lines = [f"Each row minus {against}, paired by {paired_by}. * marks an interval without 0."]
        if self.baseline.folds:
            lines.append("Over folds, the intervals have Nadeau and Bengio's correction.")
        found = [each for row in self.rows if row is not self.baseline for each in self.of(row)]
        if any(row.missing for row in self.rows):
            lines.append(
                "Where runs failed or didn't finish, a difference is of the others alone. Those "
                "may be the lucky ones, so it has no interval, and names no winner."
            )
        if any(each is None or (each.margin is None and each.pairs < 2) for each in found):
            lines.append(
                "A difference needs finite scores on the same splits, and an interval two seeds or "
                "folds."
            )
        if len(self.rows) > 2 or not self.is_named:
            lines.append("Each interval holds for one comparison that was chosen beforehand.")
        return lines + self.table.notes()

    def as_csv(self) -> str:
        parts = ("difference", "low", "high", "pairs")
        scores = [f"{name}_{part}" for name in self.metrics for part in parts]
        rows: list[list[Any]] = [[*self.table.columns, *scores, "is_baseline", *ENDINGS]]
        for row in self.rows:
            is_baseline = row is self.baseline
            numbers = [x for each in self.of(row) for x in _numbers(None if is_baseline else each)]
            counts = [getattr(row, name) for name in ENDINGS]
            rows.append([*map(show, self.table.values(row)), *numbers, show(is_baseline), *counts])
        return format_csv(rows)


def between(table: Table, row: Row, baseline: Row, metric: str) -> Difference | None:
    scores = [each.by_replicate(metric) for each in (row, baseline)]
    are_finite = all(math.isfinite(score) for each in scores for score in each.values())
    own, others = (
        {fold: run.scored_by.get(metric, run) for (fold, _), run in each.by_seed.items()}
        for each in (row, baseline)
    )
    stage, keys = "test" if metric.startswith("test/") else "val", table.run_keys
    shared = own.keys() & others.keys()
    is_alike = all(have_same_split(own[fold], others[fold], stage, keys) for fold in shared)
    is_whole = all(each.score(metric) for each in (row, baseline))
    if not (is_whole and are_finite and is_alike):
        return None
    found = difference(scores[0], scores[1], row.folds)
    return found._replace(margin=None) if found and (row.missing or baseline.missing) else found


def doubt_about_the_best(table: Table) -> str | None:
    """For the notes below a table."""
    ranked = [row for row in table.rows if row.rank]
    if len(ranked) < 2 or not table.metric:
        return None
    sign = 1 if table.mode == "max" else -1
    means = {row: sign * (row.score(table.metric) or [0.0])[0] for row in ranked}
    for row in ranked:
        if row.missing and (row in ranked[:2] or means[row] >= means[ranked[0]]):
            return f"No row is declared the best, since row {row.rank} lacks scores: {row.missing}."
    if (tied := sum(row.rank == 1 for row in ranked)) > 1:
        return f"The first {tied} rows tie, so the best can't be told from the runner-up."
    found = between(table, ranked[0], ranked[1], table.metric)
    if found and found.is_clear:
        return None
    if found is None:
        reason = "they were not scored on the same splits"
    elif found.margin is None:
        reason = "that takes two or more seeds of each"
    else:
        mean, interval = _cells(found)
        reason = f"the difference is {mean}, with a 95% interval from {interval}"
    return f"The best can't be told from the runner-up: {reason}."


def _numbers(found: Difference | None) -> list[float | None]:
    if found is None:
        return [None] * 4
    mean, margin, pairs = found
    return [mean, *([None, None] if margin is None else [mean - margin, mean + margin]), pairs]


def _cells(found: Difference | None, numbers: Numbers | None = None) -> list[str]:
    if found is None:
        return ["-", "-"]
    mean, margin, _ = found
    size = abs(mean) + (margin or 0)
    scale, style = numbers or (1, ".4f" if not size or 5e-4 <= size < 1e5 else ".2e")
    middle, low, high = (f"{scale * (mean + x * (margin or 0)):+{style}}" for x in (0, -1, 1))
    return [middle + " *" * found.is_clear, "-" if margin is None else f"{low} to {high}"]
