"""Ends each sweep with its table and its curves."""

from pathlib import Path

from torchbed.extras.report.cli import summarise
from torchbed.extras.report.runs import find_runs
from torchbed.extras.report.table import Table


def run(folder: Path) -> None:
    summarise(Table(find_runs([folder])), folder)
