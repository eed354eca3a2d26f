"""Decides which runs a report on some folders is about."""

from collections.abc import Sequence
from pathlib import Path

from torchbed.extras.report.evaluations import with_evaluations
from torchbed.extras.report.runs import RunSummary, prefer_typed_paths, read_runs, run_folders
from torchbed.utils.errors import UsageError


class NoRuns(UsageError):
    pass


def find_runs(folders: Sequence[Path]) -> list[RunSummary]:
    """A folder's evaluations count only if it has nothing else. `logs/` has many casual ones."""
    runs, evaluations = dict[Path, RunSummary](), dict[Path, RunSummary]()
    for top in folders:
        if not top.is_dir():
            raise UsageError(f"{top} is not a folder.")
        found = read_runs(run_folders(top))
        has_trained = any(run.settings and not run.is_evaluation for run in found)
        has_evaluations = not has_trained and any(run.is_evaluation for run in found)
        for run in found:
            if run.is_evaluation == has_evaluations or not run.settings:
                (evaluations if has_evaluations else runs)[run.folder] = run
    if not (joined := with_evaluations(runs, list(evaluations.values()))):
        raise NoRuns(f"There are no runs in {', '.join(map(str, folders))}.")
    prefer_typed_paths(joined)
    return joined
