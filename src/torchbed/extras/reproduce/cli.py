"""`torchbed-reproduce`: trains a run again from its snapshot, and compares the two."""

import argparse
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from torchbed.app import logs
from torchbed.app.commands import short_path
from torchbed.extras.reproduce import causes, verdict
from torchbed.extras.reproduce.code import current_project
from torchbed.extras.reproduce.history import Start, read_history
from torchbed.extras.reproduce.replay import Replay
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError
from torchbed.utils.runs import Run
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def main() -> None:
    options = _parser().parse_intermixed_args()
    logs.set_up()
    signals.listen()
    try:
        sys.exit(0 if reproduce(options) else 1)
    except Interrupted as stop:
        log.info("Interrupted, so nothing was compared.")
        sys.exit(128 + stop.signum)
    except UsageError as error:
        log.error("%s", error)
        sys.exit(1)


def reproduce(options: argparse.Namespace) -> bool:
    """Whether the run came out the same."""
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
    differences = [failure] if failure else verdict.differences(original, again)
    if not differences:
        log.info("\n%s", printable(verdict.summary(original)))
        _discard(output, options.output)
        return True
    log.info("\nNot reproduced.")
    for line in [*differences, *causes.explain(run, starts, again, options.current_code)]:
        log.info("- %s", printable(line))
    log.info("The new run is in %s", printable(short_path(output)))
    return False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Trains a run again, and exits with 0 only if its weights and metrics come out "
        "identical. This runs the code in the run's folder, and changes nothing there."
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
        raise UsageError(printable(f"Could not make {output}: {error.strerror}.")) from error
    if any(output.iterdir()):
        raise UsageError(printable(f"{output} is not empty. Choose another --output."))
    return output


def _discard(output: Path, asked: Path | None) -> None:
    if asked is None:
        shutil.rmtree(output, ignore_errors=True)


def _say_what_runs(run: Run, starts: list[Start], current_code: bool) -> None:
    if current_code:
        where = printable(current_project())
        log.info("This runs the current code in %s, and what the run's config names.", where)
    else:
        folders = dict.fromkeys(short_path(start.code or run.folder) for start in starts)
        log.info("This runs the code in %s, with your rights.", printable(" and ".join(folders)))
