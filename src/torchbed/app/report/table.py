"""Pools runs into one ranked row per configuration."""

import logging
import math
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torchbed.app.report.runs import Run
from torchbed.utils.monitor import infer_mode
from torchbed.utils.runs import read_source_hashes
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

_NO_SETTING = re.compile(
    r"seed|name|tags|trusted_targets|(paths|logger|choices)\..*|data\.(download|num_workers)"
)


@dataclass
class Row:
    runs: list[Run]

    def __post_init__(self) -> None:
        self.settings = self.runs[0].settings
        by_seed: dict[str, Run] = {}
        for run in [run for run in self.runs if run.status == "finished"]:
            first = by_seed.setdefault(repr(run.settings.get("seed")), run)
            if first is not run:  # it would narrow the spread
                log.warning(
                    "%s repeats the seed of another run: counted once.", printable(run.folder)
                )
        self.finished = list(by_seed.values())
        self.failed = sum(run.status == "failed" for run in self.runs)
        self.unfinished = sum(run.status not in ("finished", "failed") for run in self.runs)

    def mixes_code(self) -> bool:
        pooled = self.finished if self.finished[1:] else []
        return len({digest for run in pooled for digest in read_source_hashes(run.folder)}) > 1

    def score(self, metric: str) -> tuple[float, float | None] | None:
        """The mean and the sample standard deviation, if every finished run has the metric."""
        values = [run.metrics[metric] for run in self.finished if metric in run.metrics]
        if not values or len(values) < len(self.finished):
            return None
        if not all(map(math.isfinite, values)):
            return math.nan, None
        return statistics.fmean(values), statistics.stdev(values) if values[1:] else None


class Table:
    def __init__(self, runs: list[Run]) -> None:
        groups = defaultdict(list)
        for run in runs:
            groups[_identity(run)].append(run)
        self.rows = [Row(group) for group in groups.values()]
        for row in filter(Row.mixes_code, self.rows):
            where = printable(row.finished[0].folder)
            log.warning("The seeds pooled with %s ran on different code: compare code/.", where)
        self.keys = _differing_keys([row.settings for row in self.rows if row.settings])
        names = dict.fromkeys(name for run in runs for name in run.metrics)
        self.metric, self.mode = _goal(runs, list(names))
        stages = ("val/", "test/") if any(n.startswith(("val/", "test/")) for n in names) else ""
        shown = [name for name in names if name.startswith(stages) or name == self.metric]
        self.metrics = sorted(
            shown, key=lambda name: (name != self.metric, name[:3] != "val", name)
        )
        self.rows.sort(key=self._rank)
        self.problems = [run for run in runs if run.status != "finished"]

    @property
    def columns(self) -> list[str]:
        return [key.removeprefix("choices.") for key in self.keys]

    def values(self, row: Row) -> list[Any]:
        """A setting that a configuration doesn't have is empty."""
        return [row.settings.get(key, "") for key in self.keys]

    def _rank(self, row: Row) -> tuple[bool, float]:
        score = row.score(self.metric) if self.metric else None
        if score is None or math.isnan(score[0]):
            return True, 0
        return False, -score[0] if self.mode == "max" else score[0]


def _identity(run: Run) -> str:
    data_dir = str(run.settings.get("paths.data_dir"))
    settings = {k: _canonical(x, data_dir) for k, x in run.settings.items() if _is_setting(k)}
    return repr(sorted(settings.items())) if settings else str(run.folder)


def _canonical(value: Any, data_dir: str) -> str:
    """0 and 0.0 are one setting; 1 and 1.0 are not, as limits."""
    return "" if value == data_dir else "0" if value == 0 else show(value)


def _is_setting(key: str) -> bool:
    return not _NO_SETTING.fullmatch(key)


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """A group's option stands for the keys that only come and go with it."""
    keys = dict.fromkeys(key for config in configs for key in config)
    texts = {
        key: [
            _canonical(config.get(key, "\0"), str(config.get("paths.data_dir")))
            for config in configs
        ]
        for key in keys
    }
    differing = [key for key in keys if len(set(texts[key])) > 1]
    groups = [key for key in differing if re.match(r"choices\.(?!logger|paths|hparams)", key)]
    chosen = [tuple(texts[group][index] for group in groups) for index in range(len(configs))]

    def follows_from_groups(key: str) -> bool:
        values = set(zip(chosen, texts[key], strict=True))
        prefixes = tuple(group.removeprefix("choices.").replace("/", ".") for group in groups)
        belongs = key.endswith("_") or "\0" in texts[key] or key in ("data.mean", "data.std")
        is_hardware = key in ("trainer.accelerator", "trainer.devices")
        return (
            (belongs or is_hardware)
            and key.startswith(prefixes)
            and len(values) == len(set(chosen))
        )

    return [*groups, *(k for k in differing if _is_setting(k) and not follows_from_groups(k))]


def _goal(runs: list[Run], names: list[str]) -> tuple[str | None, str | None]:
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
