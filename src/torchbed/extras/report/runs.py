"""Reads the runs below a folder, and what a report needs of each."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from torchbed import migrate
from torchbed.app.version import Version
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten, lookup, map_values
from torchbed.utils.roles import Role
from torchbed.utils.runs import REPRODUCTION, Run
from torchbed.utils.text import show

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RunSummary:
    run: Run
    settings: dict[str, Any]  # the flat config; empty if the job failed before it had one
    roles: dict[str, list[str]]  # by key, as the run recorded them
    defaults: dict[str, Any]
    floats: set[str]  # the keys for which 1 means 1.0
    status: str
    metrics: dict[str, float]
    result: dict[str, Any]
    version: Version
    versions: dict[str, int] = field(default_factory=dict)  # their numbers, among the runs found
    # For the metrics that later evaluations have added: which gave each, and what went wrong.
    scored_by: dict[str, "RunSummary"] = field(default_factory=dict)
    failed_evaluations: list["RunSummary"] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.run.folder

    @property
    def is_evaluation(self) -> bool:
        return bool(self.settings.get("mode"))

    @property
    def tags(self) -> list[str]:
        tags = self.settings.get("tags")
        return list(map(show, tags)) if isinstance(tags, list) else []

    @cached_property
    def started(self) -> datetime:
        """Without a record, when the earliest of its files was written."""
        with suppress(UsageError, LookupError, TypeError, ValueError, OverflowError):
            return datetime.fromisoformat(self.run.starts[0]["started"]).astimezone(UTC)
        paths = [self.folder / name for name in (".hydra/hydra.yaml", "config.yaml", "result.json")]
        return datetime.fromtimestamp(min(x.stat().st_mtime for x in paths if x.exists()), UTC)

    @cached_property
    def order(self) -> tuple[datetime, float]:
        """Greater for a later run. `started` is exact only to the second."""
        return self.started, (self.folder / "result.json").stat().st_mtime

    @property
    def overrides(self) -> list[str]:
        """Those of its first command."""
        with suppress(UsageError):
            if isinstance(
                typed := lookup(self.run.read(".hydra/hydra.yaml"), "hydra.overrides.task"), list
            ):
                return [str(each).removeprefix("++") for each in typed]
        return []

    def typed(self, key: str) -> Any:
        """The value in the run's first command. None if it may have come from elsewhere since."""
        if self.settings.get("ckpt_path") or self.settings.get("changes"):
            return None
        try:
            return lookup(self.run.read(".hydra/config.yaml"), key)
        except UsageError:
            return None

    def curve(self, metric: str) -> dict[int, float]:
        """The metric by step, as far as `metrics.csv` has it."""
        points = {}
        try:
            for row in self.run.iter_metrics():
                if metric in row and "step" in row:
                    points[int(row["step"])] = row[metric]
        except UsageError:
            log.warning("%s has a damaged metrics.csv: its curve is cut.", self.folder)
        return points


def read_runs(folders: Iterable[Path]) -> list[RunSummary]:
    """Leaves out damaged runs, and reproductions, which repeat a run's scores."""
    runs = []
    for folder in sorted({each.resolve() for each in folders}):
        try:
            runs.append(read_run(folder))
        except UsageError as error:
            log.warning("Skipped a damaged run: %s", error)
    return [run for run in runs if f"callbacks.{REPRODUCTION}.stop_at" not in run.settings]


def prefer_typed_paths(runs: list[RunSummary]) -> None:
    """Gives runs of one command the same path, also where the first run made that folder.

    A `Role.PATH` is stored as typed until it exists, and as an absolute path from then on.
    """
    for key in {key for run in runs for key, roles in run.roles.items() if Role.PATH in roles}:
        with_path = [run for run in runs if run.settings.get(key)]
        stored = {show(run.settings[key]) for run in with_path}
        if len(stored) > 1:
            for run in with_path:
                if (typed := run.typed(key)) and show(typed) in stored:
                    run.settings[key] = typed


def run_folders(top: Path) -> Iterator[Path]:
    seen = set()
    for folder, folders, files in os.walk(top, followlinks=True):
        is_run = "result.json" in files or ("config.yaml" in files and ".hydra" in folders)
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = [name for name in folders if is_new and not is_run and name[0] != "."]
        if is_run:
            yield Path(folder)


def read_run(folder: Path) -> RunSummary:
    run = Run(folder)
    config, result, keys = run.config, run.result, run.read("keys.yaml")
    if not result or (not config and result.get("status") != "failed"):
        raise UsageError(f"{folder} lacks {'config.yaml' if result else 'result.json'}.")
    try:
        metrics = {k: math.nan if x is None else float(x) for k, x in result["metrics"].items()}
        roles = {str(key): list(map(str, names)) for key, names in keys.get("roles", {}).items()}
        defaults = {str(key): value for key, value in keys.get("defaults", {}).items()}
        floats = set(keys.get("floats", ()))
        status = str(result["status"])
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UsageError(f"{folder} has a result.json or keys.yaml that is not a run's.") from None
    settings = flatten(map_values(migrate.without_url_passwords, config))
    version = Version.of_run(run, config)
    return RunSummary(run, settings, roles, defaults, floats, status, metrics, result, version)
