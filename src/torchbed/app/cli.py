"""`train.py` and `eval.py`. Nothing here loads torch, so help, completion and typos are quick."""

import io
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import NoReturn

from hydra.core import utils as hydra_utils
from hydra.core.config_loader import ConfigLoader
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from torchbed.app import hydra_compat, logs, overrides, yaml_source
from torchbed.app.compose import absolute, compose, short_errors
from torchbed.app.job import run_job
from torchbed.app.launch import cluster
from torchbed.app.outcome import JobFailed, Outcome, outcome_of
from torchbed.app.sweep_job import run_in_sweep
from torchbed.utils import signals, snapshot
from torchbed.utils.errors import UsageError
from torchbed.utils.runs import holds_runs
from torchbed.utils.sources import CHECKOUT, CONF


def train() -> NoReturn:
    main("train")


def evaluate() -> NoReturn:
    main("eval")


def main(config_name: str) -> NoReturn:
    set_import_path()
    snapshot.read_imported()  # The snapshot must hold these modules as they are now.
    logs.set_up()
    signals.listen()
    args = hydra_compat.get_args_parser().parse_intermixed_args()
    try:
        if config_name == "eval":
            args.overrides += _for_each_run(args.overrides)
        outcome = _run(args, args.config_name or config_name)
    except JobFailed as failure:
        outcome = failure.outcome
    except Exception as error:
        outcome = outcome_of(error)
        if cluster.rank() == 0:
            outcome.report()
    if outcome.status == "failed" and cluster.world_size() > 1:
        logs.flush()
        os._exit(1)  # A normal exit would wait for the other ranks.
    sys.exit(outcome.exit_code)


def _run(args: Namespace, name: str) -> Outcome:
    with yaml_source.config_loader(*config_folders(args)) as loader:
        hydra = hydra_compat.Hydra.create_main_hydra2("torchbed", loader.get_search_path())
        if args.shell_completion:
            hydra.shell_completion(name, args.overrides)
            return Outcome("finished")
        typed = overrides.prepare(args.overrides, loader)
        with short_errors(loader, name, typed):
            if args.help or args.hydra_help or args.cfg or args.info:
                return _print(hydra, name, typed, args)
            composed = compose(loader, name, typed, args.multirun)
            if not (args.multirun or composed.hydra.mode == RunMode.MULTIRUN):
                return _run_alone(composed, loader, name)
            if cluster.world_size() > 1:
                raise UsageError(
                    "A sweep starts its own ranks. Run it without torchrun or srun -n."
                )
            # Hydra starts the sweeper, by default that of `grid.py`.
            return hydra.multirun(name, run_in_sweep, [*typed, "hydra.mode=MULTIRUN"])


def _for_each_run(typed: list[str]) -> list[str]:
    """Returns the overrides that make a sweep of an evaluation, if `ckpt_path` holds many runs."""
    by_key = {overrides.key_of(each): each for each in typed}
    paths = overrides.values_of(overrides.parse(x)) if (x := by_key.get("ckpt_path")) else []
    if not any(holds_runs(Path(absolute(path))) for path in paths):
        return []
    has_folder = "hydra.run.dir" in by_key and "hydra.sweep.dir" not in by_key
    folder = ["hydra.sweep.dir=${hydra.run.dir}"] if has_folder else []
    return ["hydra/sweeper=each_run", "hydra.mode=MULTIRUN", *folder]


def config_folders(args: Namespace) -> list[Path]:
    if args.config_dir and not os.path.isdir(args.config_dir):
        raise UsageError(f"--config-dir {args.config_dir} is not a folder.")
    return [Path(os.path.abspath(x)) for x in (args.config_path or CONF, args.config_dir) if x]


def _run_alone(composed: DictConfig, loader: ConfigLoader, name: str) -> Outcome:
    """Does what `@hydra.main` does, but adds no line of its own to a job that fails."""

    def task(config: DictConfig) -> Outcome:
        if (outcome := run_job(config)).status != "finished":
            raise JobFailed(outcome)
        return outcome

    composed.hydra.mode = RunMode.RUN
    context = HydraContext(loader, callbacks := hydra_compat.Callbacks(composed))
    callbacks.on_run_start(config=composed, config_name=name)
    returned = hydra_utils.run_job(task, composed, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=composed, config_name=name, job_return=returned)
    return hydra_compat.value_of(returned)


def _print(hydra: hydra_compat.Hydra, name: str, typed: list[str], args: Namespace) -> Outcome:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A config may hold what the locale can't show.
        sys.stdout.reconfigure(errors="backslashreplace")
    args.overrides = typed
    if args.help or args.hydra_help:
        show_help = hydra.app_help if args.help else hydra.hydra_help
        show_help(name, hydra_compat.get_args_parser(), args)
    elif args.cfg:
        hydra.show_cfg(name, typed, args.cfg, args.package, args.resolve)
    else:
        hydra.show_info(args.info, name, typed)
    return Outcome("finished")


def set_import_path() -> None:
    sys.path.append(os.getcwd())  # An installed command must find the user's targets too.
    if CHECKOUT:
        own = [str(CHECKOUT / "src")]
        if any((CHECKOUT.parent / x).exists() for x in ("provenance.json", "multirun.yaml")):
            own.append(str(CHECKOUT / snapshot.EXTERNAL))  # This program is a run's snapshot.
            sys.path.insert(1, own[-1])
        # The fork server and Slurm's jobs start anew, and might import another installed copy.
        entries = [*own, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, entries)))
