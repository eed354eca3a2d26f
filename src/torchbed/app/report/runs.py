"""Finds the runs below some folders, and reads what a report needs of each."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchbed.app.config.values import is_evaluation
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten
from torchbed.utils.runs import Run
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


@dataclass
class RunSummary:
    run: Run
    settings: dict[str, Any]  # the flat config; empty if the job failed before it had one
    roles: dict[str, list[str]]  # by key, as the run recorded them
    defaults: dict[str, Any]
    status: str
    metrics: dict[str, float]
    result: dict[str, Any]

    @property
    def folder(self) -> Path:
        return self.run.folder

    def curve(self, metric: str) -> dict[int, float]:
        """The metric by step, as far as `metrics.csv` has it."""
        points = {}
        try:
            for row in self.run.iter_metrics():
                if metric in row and "step" in row:
                    points[int(row["step"])] = row[metric]
        except UsageError:
            log.warning("%s has a damaged metrics.csv: its curve is cut.", printable(self.folder))
        return points


def find_runs(folders: Sequence[Path]) -> list[RunSummary]:
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{printable(folder)} is not a folder.")
    runs = []
    for folder in sorted({found.resolve() for top in folders for found in _run_folders(top)}):
        try:
            run = _read(folder)
        except UsageError as error:
            log.warning("Skipped a damaged run: %s", printable(error))
            continue
        if not is_evaluation(run.settings):  # an evaluation repeats the scores of its run
            runs.append(run)
    if not runs:
        raise UsageError(f"There are no runs in {printable(', '.join(map(str, folders)))}.")
    return runs


def _run_folders(top: Path) -> Iterator[Path]:
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        is_run = "result.json" in files or ("config.yaml" in files and ".hydra" in folders)
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = [name for name in folders if is_new and not is_run and name[0] != "."]
        if is_run:
            yield Path(folder)


def _read(folder: Path) -> RunSummary:
    run = Run(folder)
    config, result, keys = run.config, run.result, run.roles_and_defaults
    if not result or (not config and result.get("status") != "failed"):
        raise UsageError(f"{folder} lacks {'config.yaml' if result else 'result.json'}.")
    try:
        metrics = {k: math.nan if x is None else float(x) for k, x in result["metrics"].items()}
        roles = {key: list(map(str, names)) for key, names in keys.get("roles", {}).items()}
        defaults = dict(keys.get("defaults", {}))
        status = str(result["status"])
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UsageError(f"{folder} has a result.json or keys.yaml that is not a run's.") from None
    return RunSummary(run, flatten(config), roles, defaults, status, metrics, result)
