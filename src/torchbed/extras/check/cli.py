"""The command: it composes the config as `train.py` does, runs the checks and prints the table."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals

from torchbed.app import logs, overrides, yaml_source
from torchbed.app.cli import config_folders, set_import_path
from torchbed.app.compose import compose
from torchbed.app.masking import masks_of
from torchbed.app.outcome import JobFailed, outcome_of
from torchbed.app.plan import Plan
from torchbed.extras.check.checks import CHECKS, FAILS, Verdict, run_checks
from torchbed.extras.check.runner import EPOCHS, Runner
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError
from torchbed.utils.terminal import log_table

log = logging.getLogger(__name__)

NONE_FAILED, SOME_FAILED, CANNOT_CHECK = 0, 1, 2  # These are the exit codes.


def main() -> None:
    options = parser().parse_intermixed_args()
    set_import_path()
    logs.set_up()
    signals.listen()
    try:
        with tempfile.TemporaryDirectory(prefix="torchbed-check-") as folder:
            runner = Runner(make_plan(options, Path(folder)), options.updates, options.ignore)
            log.info(
                "Training %d epochs of up to %d updates, in several ways.", EPOCHS, options.updates
            )
            verdicts = run_checks(runner, options.skip)
    except Interrupted as stop:
        log.info("Interrupted, so nothing was compared.")
        sys.exit(128 + stop.signum)
    except Exception as error:
        (error.outcome if isinstance(error, JobFailed) else outcome_of(error)).report()
        sys.exit(CANNOT_CHECK)
    show(verdicts)
    sys.exit(SOME_FAILED if any(x.result == FAILS for x in verdicts.values()) else NONE_FAILED)


def make_plan(options: argparse.Namespace, folder: Path) -> Plan:
    """The plan of a new run. With `ckpt_path`, it has that run's config."""
    if options.updates < 2:
        raise UsageError("--updates must be at least 2, so that a run can stop in mid-epoch.")
    with yaml_source.config_loader(*config_folders(options)) as loader:
        setup_globals()  # It registers Hydra's resolvers, such as `now`.
        typed = overrides.prepare(options.overrides, loader)
        swept = [each for each in typed if overrides.parse(each).is_sweep_override()]
        if swept or options.multirun:
            raise UsageError(
                f"{' '.join(swept) or '-m'} asks for a sweep, and one experiment is checked at a "
                "time. Give each key one value, and leave out -m."
            )
        composed = compose(loader, options.config_name, typed)
    composed.hydra.runtime.output_dir = str(folder)
    HydraConfig.instance().set_config(composed)
    plan = Plan(composed, composed.hydra, folder)
    plan.folder, plan.checkpoint, plan.earlier, plan.sweep = folder, None, None, None
    logs.hide(masks_of(plan.config))
    return plan


def show(verdicts: dict[str, Verdict]) -> None:
    rows = [(name, CHECKS[name].title, verdict.result) for name, verdict in verdicts.items()]
    log_table(log, [("check", "compares", "result"), *rows])
    for name, verdict in verdicts.items():
        if verdict.explanation:
            log.info("\n%s %s: %s", name, verdict.phrase(), verdict.explanation)


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="torchbed-check",
        description="Trains an experiment for a few updates in several ways that should agree, in "
        "a temporary folder. It exits with 0 if no check fails, with 1 if one does, and with 2 if "
        "the experiment doesn't run.",
    )
    add = result.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="as for train.py")
    add("--updates", type=int, default=3, metavar="N", help="the most in each epoch (default: 3)")
    add("--skip", action="append", default=[], choices=CHECKS, help="leaves out a check")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="leaves out what it names")
    add("-cd", "--config-dir", metavar="FOLDER", help="as for train.py")
    add("-cp", "--config-path", metavar="FOLDER", help="as for train.py")
    add("-cn", "--config-name", default="train", metavar="NAME", help="as for train.py")
    add("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    return result
