"""Finds run folders and reads them."""

import csv
import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchbed.utils.errors import UsageError
from torchbed.utils.nested import flatten
from torchbed.utils.runs import read_config, read_result
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]  # the flat config; empty if the job failed before it had one
    status: str
    metrics: dict[str, float]
    result: dict[str, Any]

    def curve(self, metric: str) -> dict[int, float]:
        """The metric by step, as far as `metrics.csv` has it."""
        points = {}
        try:
            with (self.folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
                rows = csv.reader(file)
                header = next(rows, [])
                column = header.index(metric) if metric in header else None
                for row in rows if column else ():
                    if column and len(row) == len(header) and row[column]:
                        points[int(row[0])] = float(row[column])
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, csv.Error):
            log.warning("%s has a damaged metrics.csv: its curve is cut.", printable(self.folder))
        return points


def find_runs(folders: Sequence[Path]) -> list[Run]:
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
        if not run.settings.get("mode"):  # an evaluation repeats the scores of its run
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


def _read(folder: Path) -> Run:
    config, result = read_config(folder), read_result(folder)
    if result is None or (config is None and result.get("status") != "failed"):
        raise UsageError(f"{folder} lacks {'config.yaml' if result else 'result.json'}.")
    try:
        metrics = {
            name: math.nan if x is None else float(x) for name, x in result["metrics"].items()
        }
        return Run(folder, flatten(config or {}), str(result["status"]), metrics, result)
    except (KeyError, AttributeError, TypeError, ValueError):
        raise UsageError(f"{folder / 'result.json'} is not a run's result.") from None
