"""`eval.py ckpt_path=SWEEP`: a grid with a job for each finished run in the folder."""

import logging
from pathlib import Path

from torchbed.app.commands import short_path
from torchbed.app.compose import absolute
from torchbed.app.grid import Grid
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of, parse, quote, values_of
from torchbed.extras.report.runs import read_runs, run_folders
from torchbed.utils.errors import UsageError
from torchbed.utils.runs import holds_runs
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)


class EachRun(Grid):
    def sweep(self, arguments: list[str]) -> Outcome:
        others = [each for each in arguments if key_of(each) != "ckpt_path"]
        *_, typed = (each for each in arguments if key_of(each) == "ckpt_path")
        tops = [Path(absolute(value)) for value in values_of(parse(typed))]
        paths = [path for top in tops for path in (_finished_in(top) if holds_runs(top) else [top])]
        values = ",".join(quote(short_path(path)) for path in paths)
        return super().sweep([*others, f"++ckpt_path={values}"])


def _finished_in(folder: Path) -> list[Path]:
    runs = [run for run in read_runs(run_folders(folder)) if not run.is_evaluation]
    if not (finished := [run.folder for run in runs if run.status == "finished"]):
        raise UsageError(f"{short_path(folder)} has no finished run to evaluate.")
    if others := [f"{run.folder.name} ({run.status})" for run in runs if run.status != "finished"]:
        log.info("Left out, since they haven't finished: %s.", list_some(others))
    return finished
