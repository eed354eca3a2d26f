"""Pools runs into one ranked row per configuration."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

from torchbed.app.version import is_of_template
from torchbed.extras.report.evaluations import describe_evaluations, plain_name, split_name
from torchbed.extras.report.runs import RunSummary
from torchbed.extras.report.settings import RunKeys
from torchbed.extras.report.versions import KINDS, describe_versions, number_versions
from torchbed.utils.monitor import infer_mode, without_matrices
from torchbed.utils.roles import Role
from torchbed.utils.text import list_some, show

ENDINGS = {"failed": "failed", "unfinished": "didn't finish", "pruned": "were pruned"}


class Row:
    """The runs of one configuration, on one version of the code and of the data."""

    def __init__(self, runs: list[RunSummary], keys: RunKeys) -> None:
        self.runs, self.settings = runs, keys.with_defaults(runs[0].settings)
        self.finished = [run for run in runs if run.status == "finished"]
        self.by_seed = {keys.replicate(keys.with_defaults(x.settings)): x for x in self.finished}
        self.folds = keys.folds(self.settings)
        self.rank: int | None = None  # from 1, and alike for ties; None without a score
        # For the seed, the fold and their like, the values that the finished runs had.
        self.replicates = {
            key: sorted({show(run.settings.get(key)) for run in self.finished})
            for key in keys.replicate_keys(self.settings)
        }
        self.failed = sum(run.status == "failed" for run in self.runs)
        self.pruned = sum(run.status == "pruned" for run in self.runs)
        self.unfinished = sum(run.status not in ("finished", "failed", "pruned") for run in runs)

    @property
    def missing(self) -> str:
        """Says which seeds have no score. The others alone may flatter the row."""
        counts = [(getattr(self, name), words) for name, words in ENDINGS.items()]
        found = " and ".join(f"{count} {words}" for count, words in counts if count)
        return found and f"of its {len(self.runs)} runs, {found}"

    def by_replicate(self, metric: str) -> dict[tuple[Hashable, Hashable], float]:
        return {key: x.metrics[metric] for key, x in self.by_seed.items() if metric in x.metrics}

    def score(self, metric: str) -> tuple[float, float | None] | None:
        """The mean and the sample standard deviation, if every finished run has the metric."""
        values = [run.metrics[metric] for run in self.finished if metric in run.metrics]
        if not values or len(values) < len(self.finished):
            return None
        if not all(map(math.isfinite, values)):
            return math.nan, None
        return statistics.fmean(values), statistics.stdev(values) if values[1:] else None


class Table:
    def __init__(
        self, runs: list[RunSummary], pools_versions: bool = False, keeps_replaced: bool = False
    ) -> None:
        if not runs[0].versions:
            number_versions(runs)
        self.run_keys = keys = RunKeys(runs)
        self.replaced = _replaced(
            runs, keys, pools_versions or not keeps_replaced, not pools_versions
        )
        runs = [run for run in runs if run not in self.replaced]
        self.versions = {name: list(describe_versions(runs, name, keys)) for name in KINDS}
        self.pools_versions = pools_versions
        apart = [name for name in KINDS if self.versions[name] and not pools_versions]
        groups = defaultdict(list)
        for run in runs:
            groups[_configuration(run, keys), *(run.versions[name] for name in apart)].append(run)
        self.rows = [Row(group, keys) for group in groups.values()]
        self.keys = [*keys.columns([row.settings for row in self.rows if row.settings]), *apart]
        self.left_out = 0  # runs without a score that a filter has removed
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        self.metric, self.mode = _goal(runs, list(names))
        stages = ("val/", "test/") if any(n.startswith(("val/", "test/")) for n in names) else ""
        shown = [name for name in names if name.startswith(stages) or name == self.metric]
        self.metrics = sorted(
            shown, key=lambda x: (x != self.metric, x[:3] != "val", plain_name(x), x)
        )
        unmatrixed = without_matrices(set(map(plain_name, self.metrics)))
        self.shown_metrics = [name for name in self.metrics if plain_name(name) in unmatrixed]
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
        settings = row.settings | row.runs[0].versions | row.replicates
        return [settings.get(key, "") for key in self.keys]

    def notes(self) -> list[str]:
        """What a reader must know of the runs behind any table."""
        reasons = defaultdict(list)
        for run in self.problems:
            error = str(run.result.get("error") or "").partition("\n")[0]
            if run.status != "pruned":  # the table shows that, and there is no more to say
                reasons[f"{run.status}: {error}" if error else run.status].append(run.folder.name)
        lines = [f"{list_some(names)} {reason}" for reason, names in reasons.items()]
        if self.left_out:
            lines.append(
                f"--status leaves out {self.left_out} run(s) that failed or didn't finish."
            )
        if names := [run.folder.name for run in self.replaced]:
            lines.append(f"Replaced by a later run of the same seed: {list_some(names)}.")
            present = {repr(run.versions) for row in self.rows for run in row.runs}
            if any(repr(run.versions) not in present for run in self.replaced):
                lines[-1] += " To see those on other code or data too, add --keep-replaced."
        for column, found in self.versions.items():
            how = (
                "are pooled, by --pool" if self.pools_versions else "stand apart; --pool joins them"
            )
            lines += [f"Runs on different {KINDS[column]} {how}. {' '.join(found)}"] * bool(found)
        if files := self._pooled_across_updates():
            lines.append(
                f"Pooled across an update of the template, which changed {list_some(files)}."
            )
        finished = [row.finished for row in self.rows]
        return lines + describe_evaluations(finished) + _describe_overlaps(finished)

    def _pooled_across_updates(self) -> list[str]:
        """An edit of the user's own to one of those files would look the same."""
        versions = [[run.version for run in row.finished] for row in self.rows]
        pairs = [(each[0], other) for each in versions for other in each[1:]]
        pairs = [(one, other) for one, other in pairs if one.core != other.core]
        return sorted({x for a, b in pairs for x in a.changed_code(b, True) if is_of_template(x)})

    def _rank_rows(self) -> None:
        """A row with a seed that didn't finish ranks below all whole ones.

        Of rows that tie, a search's earlier trial comes first, as in its study.
        """
        scores = {row: row.score(self.metric) if self.metric else None for row in self.rows}
        sign = -1 if self.mode == "max" else 1
        costs = {row: sign * x[0] for row, x in scores.items() if x and not math.isnan(x[0])}
        leader = None
        for rank, row in enumerate(sorted(costs, key=lambda x: (bool(x.missing), costs[x])), 1):
            is_alike = leader and bool(leader.missing) == bool(row.missing)
            if not (leader and is_alike and math.isclose(costs[row], costs[leader], rel_tol=1e-12)):
                leader, row.rank = row, rank
            row.rank = leader.rank
        self.rows.sort(key=lambda row: (row.rank or math.inf, min(map(_trial_number, row.runs))))


def _describe_overlaps(rows: list[list[RunSummary]]) -> list[str]:
    found = {}
    for run in (run for row in rows for run in row):
        for metric in run.metrics:
            stage, name = metric.partition("/")[0], split_name(metric)[1]
            if count := run.scored_by.get(metric, run).version.shared.get(stage):
                found[f"{stage} split ({name})" if name else f"{stage} split"] = count
    return [
        f"{count} samples of the {split} are in the training too, so its scores may be too good."
        for split, count in found.items()
    ]


def _configuration(run: RunSummary, keys: RunKeys) -> str:
    config = keys.with_defaults(run.settings)
    return keys.configuration(config) if config else str(run.folder)


def _replaced(
    runs: list[RunSummary], keys: RunKeys, across_versions: bool, keeps_failures: bool
) -> list[RunSummary]:
    """The runs whose seed was run again: to its end, or on other code or data."""
    by_seed, replaced = defaultdict[Any, list[RunSummary]](list), {}
    for run in sorted(runs, key=lambda run: run.order, reverse=True):
        seed = keys.replicate(keys.with_defaults(run.settings))
        later = by_seed[_configuration(run, keys), seed, across_versions or repr(run.versions)]
        is_redone = any(x.status == "finished" and x.versions == run.versions for x in later)
        if is_redone or any(each.versions != run.versions for each in later):
            replaced[run] = is_redone
        later.append(run)

    def row_of(run: RunSummary) -> tuple[str, str]:
        return _configuration(run, keys), repr(run.versions)

    # A failure stays with its version's other seeds, which would otherwise look like all there are.
    rows = {row_of(run) for run in runs if run not in replaced} if keeps_failures else set()
    return [
        run
        for run, is_redone in replaced.items()
        if is_redone or run.status == "finished" or row_of(run) not in rows
    ]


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
