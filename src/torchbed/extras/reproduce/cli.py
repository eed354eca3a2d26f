"""`torchbed-reproduce`: trains a run again from its snapshot, and compares the two."""

import argparse
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from torchbed.app import logs
from torchbed.app.commands import short_path
from torchbed.app.outcome import outcome_of
from torchbed.extras.reproduce import causes, verdict
from torchbed.extras.reproduce.code import current_project
from torchbed.extras.reproduce.history import Start, read_history
from torchbed.extras.reproduce.replay import Replay
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError
from torchbed.utils.runs import Run

log = logging.getLogger(__name__)

SAME, DIFFERS, CANNOT_CHECK = 0, 1, 2  # These are the exit codes, as they are for diff.


def main() -> None:
    options = _parser().parse_intermixed_args()
    logs.set_up()
    signals.listen()
    try:
        sys.exit(reproduce(options))
    except Interrupted as stop:
        log.info("Interrupted, so nothing was compared.")
        sys.exit(128 + stop.signum)
    except Exception as error:
        outcome_of(error).report()
        sys.exit(CANNOT_CHECK)


def reproduce(options: argparse.Namespace) -> int:
    """Returns the exit code."""
    run = Run(options.run)
    original = verdict.Evidence.of(run, options.steps, options.ignore)
    starts = read_history(run, original.stop)
    with tempfile.TemporaryDirectory(prefix="torchbed-") as workspace:
        replay = Replay(run, starts, Path(workspace), options.overrides, options.current_code)
        output = _make_output(options.output, run)
        _say_what_runs(run, starts, options.current_code)
        try:
            failure = replay.train(output)
        except BaseException:
            _discard(output, options.output)
            raise
    again = Run(output, missing_ok=True)
    # What a failed training has logged may differ already.
    differences = verdict.differences(original, again, is_partial=bool(failure))
    if not (differences or failure):
        log.info("\n%s", verdict.summary(original))
        _discard(output, options.output)
        return SAME
    log.info("\nNot reproduced." if differences else "\nThe run could not be checked.")
    for line in [
        *differences,
        *filter(None, [failure]),
        *causes.explain(run, starts, again, options.current_code),
    ]:
        log.info("- %s", line)
    log.info("The new run is in %s", short_path(output))
    return DIFFERS if differences else CANNOT_CHECK


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Trains a run again. It exits with 0 if the weights and metrics come out "
        "identical, with 1 if they differ, and with 2 if it can't check. This runs the code in "
        "the run's folder, and changes nothing there."
    )
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for what has moved: data.root=PATH")
    add("-o", "--output", type=Path, metavar="FOLDER", help="keeps the new run there")
    add("--steps", type=int, metavar="N", help="compares only what was logged up to this step")
    add("--current-code", action="store_true", help="runs this project's code, not the snapshot")
    ignores = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--ignore", **ignores, help="metrics that measure time: 'time/*'")  # type: ignore[arg-type]
    return parser


def _make_output(asked: Path | None, run: Run) -> Path:
    if asked is None:
        return Path(tempfile.mkdtemp(prefix="torchbed-reproduction-")).resolve()
    output = asked.expanduser().resolve()
    if output.is_relative_to(run.folder.resolve()):
        raise UsageError(
            "--output lies inside the run, which stays as it is. Choose another folder."
        )
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Could not make {output}: {error.strerror}.") from error
    if any(output.iterdir()):
        raise UsageError(f"{output} is not empty. Choose another --output.")
    return output


def _discard(output: Path, asked: Path | None) -> None:
    if asked is None:
        shutil.rmtree(output, ignore_errors=True)


def _say_what_runs(run: Run, starts: list[Start], current_code: bool) -> None:
    if current_code:
        where = current_project()
        log.info("This runs the current code in %s, and what the run's config names.", where)
    else:
        folders = dict.fromkeys(short_path(start.code or run.folder) for start in starts)
        log.info("This runs the code in %s, with your rights.", " and ".join(folders))
