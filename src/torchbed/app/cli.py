"""The two programs. Nothing here loads torch, so help, completion and typos are quick."""

import io
import os
import sys
from argparse import Namespace
from typing import Any, NoReturn

import hydra
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode

from torchbed.app import cluster, job, logs, overrides, yaml_source
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.utils import signals
from torchbed.utils.errors import UsageError


def train() -> NoReturn:
    _main("train")


def evaluate() -> NoReturn:
    _main("eval")


def _main(config_name: str) -> NoReturn:
    sys.path.append(os.getcwd())  # for the user's own targets, also from an installed command
    version.setbase("1.3")
    yaml_source.install()
    args = get_args_parser().parse_intermixed_args()
    if args.help or args.hydra_help or args.cfg or args.info or args.shell_completion:
        sys.argv[1:] = overrides.for_printing(sys.argv[1:], args.overrides)
        _print_with_hydra(config_name)
    logs.set_up()
    signals.listen()
    try:
        outcome = _run(args, args.config_name or config_name)
    except Exception as error:
        outcome = outcome_of(error)
        if cluster.rank() == 0:
            outcome.report()
    if outcome.status == "failed" and cluster.world_size() > 1:
        logs.flush()
        os._exit(1)  # a normal exit would wait for the other ranks
    sys.exit(outcome.exit_code)


def _run(args: Namespace, config_name: str) -> Outcome:
    search_path = create_config_search_path(os.path.abspath(args.config_path or yaml_source.CONF))
    if args.config_dir:
        if not os.path.isdir(args.config_dir):
            raise UsageError(f"--config-dir {args.config_dir} is not a folder.")
        extra = f"file://{os.path.abspath(args.config_dir)}"
        search_path.prepend("command-line", extra, anchor=SearchPathQuery(provider="schema"))
    app = Hydra.create_main_hydra2("torchbed", search_path)
    typed = overrides.prepare(args.overrides, app.config_loader)
    with overrides.explaining(app.config_loader, config_name, typed):
        if not args.multirun:
            try:
                return app.run(config_name, job.run_alone, typed).return_value
            # Hydra's replies to a config that asks for a sweep by itself.
            except (AssertionError, ConfigCompositionException):
                if app.get_mode(config_name, typed) != RunMode.MULTIRUN:
                    raise
        if cluster.world_size() > 1:
            raise UsageError("A sweep starts its own ranks. Run it without torchrun or srun -n.")
        from torchbed.app.sweep_job import run_in_sweep

        return app.multirun(config_name, run_in_sweep, [*typed, "hydra.mode=MULTIRUN"])


def _print_with_hydra(config_name: str) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a config may hold what the locale can't show
        sys.stdout.reconfigure(errors="backslashreplace")
    before = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and prints no traceback itself
    try:
        hydra.main(str(yaml_source.CONF), config_name, version_base="1.3")(_nothing)()
    except (UsageError, HydraException) as error:
        if before == "1":
            raise
        sys.exit(f"Error: {str(error).partition('Config search path')[0].strip()}")
    sys.exit(0)


def _nothing(config: Any) -> None: ...
