"""Pools runs into one ranked row per configuration."""

import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from torchbed.extras.report.runs import RunSummary
from torchbed.extras.report.settings import RunKeys
from torchbed.utils.monitor import infer_mode, without_matrices
from torchbed.utils.roles import Role
from torchbed.utils.text import show

log = logging.getLogger(__name__)


class Row:
    """One configuration's runs."""

    def __init__(self, runs: list[RunSummary], keys: RunKeys) -> None:
        self.runs, self.settings = runs, keys.with_defaults(runs[0].settings)
        by_seed: dict[tuple[str, str], RunSummary] = {}
        for run in [run for run in runs if run.status == "finished"]:
            first = by_seed.setdefault(keys.replicate(keys.with_defaults(run.settings)), run)
            if first is not run:  # it would narrow the spread
                where = run.folder
                log.warning("%s repeats the seed of another run: counted once.", where)
        self._by_seed, self.finished = by_seed, list(by_seed.values())
        self.folds, self.split = keys.folds(self.settings), keys.split(self.settings)
        self.rank: int | None = None  # from 1, and alike for ties; None without a score
        # For the seed, the fold and their like, the values that the finished runs had.
        self.replicates = {
            key: sorted({show(run.settings.get(key)) for run in self.finished})
            for key in keys.replicate_keys(self.settings)
        }
        self.failed = sum(run.status == "failed" for run in self.runs)
        self.pruned = sum(run.status == "pruned" for run in self.runs)
        self.unfinished = sum(run.status not in ("finished", "failed", "pruned") for run in runs)

    def by_replicate(self, metric: str) -> dict[tuple[Hashable, Hashable], float]:
        return {key: x.metrics[metric] for key, x in self._by_seed.items() if metric in x.metrics}

    def mixes_code(self) -> bool:
        if len(self.finished) < 2:
            return False
        return len(set().union(*(each.source_hashes for each in self.finished))) > 1

    def score(self, metric: str) -> tuple[float, float | None] | None:
        """The mean and the sample standard deviation, if every finished run has the metric."""
        values = [run.metrics[metric] for run in self.finished if metric in run.metrics]
        if not values or len(values) < len(self.finished):
            return None
        if not all(map(math.isfinite, values)):
            return math.nan, None
        return statistics.fmean(values), statistics.stdev(values) if values[1:] else None


class Table:
    def __init__(self, runs: list[RunSummary]) -> None:
        keys, groups = RunKeys(runs), defaultdict(list)
        for run in runs:
            config = keys.with_defaults(run.settings)
            groups[keys.configuration(config) if config else str(run.folder)].append(run)
        self.rows = [Row(group, keys) for group in groups.values()]
        for row in filter(Row.mixes_code, self.rows):
            where = row.finished[0].folder
            log.warning("The seeds pooled with %s ran on different code: compare code*/.", where)
        self.keys = keys.columns([row.settings for row in self.rows if row.settings])
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        self.metric, self.mode = _goal(runs, list(names))
        stages = ("val/", "test/") if any(n.startswith(("val/", "test/")) for n in names) else ""
        shown = [name for name in names if name.startswith(stages) or name == self.metric]
        self.metrics = sorted(
            shown, key=lambda name: (name != self.metric, name[:3] != "val", name)
        )
        self.shown_metrics = without_matrices(self.metrics)
        self._rank_rows()
        splits = [
            [(key, values) for key, values in row.replicates.items() if keys.has(key, Role.SPLIT)]
            for row in self.rows
            if row.finished
        ]
        self.mixes_folds = any(each != splits[0] for each in splits)
        self.problems = [run for run in runs if run.status != "finished"]

    @property
    def columns(self) -> list[str]:
        return [key.removeprefix("choices.") for key in self.keys]

    @property
    def pooled_over(self) -> list[str]:
        varied = (key for row in self.rows for key, values in row.replicates.items() if values[1:])
        return sorted(set(varied), reverse=True) or ["seed"]

    def values(self, row: Row) -> list[Any]:
        """A setting that a configuration doesn't have is empty."""
        return [row.replicates.get(key, row.settings.get(key, "")) for key in self.keys]

    def _rank_rows(self) -> None:
        """Of rows that tie, a search's earlier trial comes first, as in its study."""
        scores = {row: row.score(self.metric) if self.metric else None for row in self.rows}
        sign = -1 if self.mode == "max" else 1
        costs = {row: sign * x[0] for row, x in scores.items() if x and not math.isnan(x[0])}
        leader = None
        for rank, row in enumerate(sorted(costs, key=costs.__getitem__), 1):
            if not (leader and math.isclose(costs[row], costs[leader], rel_tol=1e-12)):
                leader, row.rank = row, rank
            row.rank = leader.rank
        self.rows.sort(key=lambda row: (row.rank or math.inf, min(map(_trial_number, row.runs))))


def _trial_number(run: RunSummary) -> float:
    number = run.result.get("trial")
    return number if isinstance(number, int) else -1  # It is no trial.


def _goal(runs: list[RunSummary], names: list[str]) -> tuple[str | None, str | None]:
    """What the runs optimized. Never a test metric."""
    goals = Counter(
        (str(run.result["optimized_metric"]), str(run.result["optimized_mode"]))
        for run in runs
        if run.result.get("optimized_metric") and run.result.get("optimized_mode")
    )
    fallbacks = [(name, infer_mode(name)) for name in ("val/acc", "val/loss", "train/loss")]
    candidates = [goal for goal, _ in goals.most_common()] + [f for f in fallbacks if f[0] in names]
    candidates = [goal for goal in candidates if not goal[0].startswith("test/")]
    # A training metric ranks only where nothing was validated.
    return min(candidates, key=lambda goal: not goal[0].startswith("val/"), default=(None, None))
