"""The two programs. Nothing here loads torch, so help, completion and typos are quick."""

import io
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from hydra.errors import ConfigCompositionException
from hydra.types import RunMode

from torchbed.app import logs
from torchbed.app.config import overrides, yaml_source
from torchbed.app.config.override_errors import explaining, refuse_sweeps
from torchbed.app.hydra_compat import Hydra, get_args_parser, print_for, run_once
from torchbed.app.launch import cluster
from torchbed.app.launch.outcome import JobFailed, Outcome, outcome_of
from torchbed.app.run.job import run_alone
from torchbed.app.sweep.job import run_in_sweep
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.snapshot import EXTERNAL
from torchbed.utils.sources import CHECKOUT, CONF
from torchbed.utils.streams import ignore_output_errors


def train() -> NoReturn:
    _main("train")


def evaluate() -> NoReturn:
    _main("eval")


def _main(config_name: str) -> NoReturn:
    sys.path.append(os.getcwd())  # for the user's own targets, also from an installed command
    _hand_on_source()
    ignore_output_errors()
    yaml_source.install()
    args = get_args_parser().parse_intermixed_args()
    config_name = args.config_name or config_name
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        _print(args, config_name)
    logs.set_up()
    signals.listen()
    try:
        outcome = _run(args, config_name)
    except JobFailed as failure:
        outcome = failure.outcome
    except Exception as error:
        outcome = outcome_of(error)
        if cluster.rank() == 0:
            outcome.report()
    if outcome.status == "failed" and cluster.world_size() > 1:
        logs.flush()
        os._exit(1)  # a normal exit would wait for the other ranks
    sys.exit(outcome.exit_code)


def _hand_on_source() -> None:
    """The fork server and Slurm's jobs start anew, and might import another installed copy."""
    if CHECKOUT:
        own = [str(CHECKOUT / "src")]
        if (CHECKOUT.parent / "provenance.json").exists():  # a run's snapshot
            own.append(str(CHECKOUT / EXTERNAL))
            sys.path.insert(1, own[-1])
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        source_first = dict.fromkeys(filter(None, [*own, *entries]))
        os.environ["PYTHONPATH"] = os.pathsep.join(source_first)


def _start_hydra(args: Namespace) -> Hydra:
    if args.config_dir and not os.path.isdir(args.config_dir):
        raise UsageError(f"--config-dir {args.config_dir} is not a folder.")
    main = Path(os.path.abspath(args.config_path or CONF))
    config_dir = Path(os.path.abspath(args.config_dir)) if args.config_dir else None
    return Hydra.create_main_hydra2("torchbed", yaml_source.search_path(main, config_dir))


def _run(args: Namespace, config_name: str) -> Outcome:
    app = _start_hydra(args)
    typed = overrides.prepare(args.overrides, app.config_loader)
    with explaining(app.config_loader, config_name, typed):
        if not args.multirun:
            try:
                return run_once(app, config_name, run_alone, typed)
            # Hydra raises these when the config asks for a sweep by itself, without -m.
            except (AssertionError, ConfigCompositionException):
                if app.get_mode(config_name, typed) != RunMode.MULTIRUN:
                    refuse_sweeps(typed)
                    raise
        if cluster.world_size() > 1:
            raise UsageError("A sweep starts its own ranks. Run it without torchrun or srun -n.")
        return app.multirun(config_name, run_in_sweep, [*typed, "hydra.mode=MULTIRUN"])


def _print(args: Namespace, config_name: str) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config may hold what the locale can't show
        sys.stdout.reconfigure(errors="backslashreplace")
    args.overrides = overrides.for_printing(args.overrides)
    try:
        app = _start_hydra(args)
        with explaining(app.config_loader, config_name, args.overrides):
            print_for(app, config_name, args)
    except UsageError as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        sys.exit(f"Error: {error}")
    sys.exit(0)
