"""Ends each sweep with its table and its curves."""

from contextlib import suppress
from pathlib import Path

from torchbed.extras.report.cli import summarise
from torchbed.extras.report.finding import NoRuns, find_runs
from torchbed.extras.report.table import Table


def run(folder: Path) -> None:
    with suppress(NoRuns):  # Checkpoints that lie in no run can be evaluated, but not pooled.
        summarise(Table(find_runs([folder])), folder)
