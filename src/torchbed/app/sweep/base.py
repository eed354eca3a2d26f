"""What a grid and a search share: checking and launching jobs, stopping, and ending."""

import logging
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, run_job
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from torchbed import extras
from torchbed.app.config.checks import check_targets
from torchbed.app.config.overrides import key_of
from torchbed.app.config.values import is_evaluation
from torchbed.app.hydra_compat import is_basic_launcher, value_of
from torchbed.app.launch.outcome import JobFailed, Outcome
from torchbed.app.run.commands import short_path
from torchbed.app.run.job import make_plan
from torchbed.app.sweep.folders import (
    CONTROL,
    ask_to_stop,
    asked_to_stop,
    folder_name,
    share_a_mistake,
)
from torchbed.app.sweep.job import run_in_sweep
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.files import try_lock, write_text
from torchbed.utils.links import own_folder
from torchbed.utils.runs import Run
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


class Sweep(Sweeper):
    config: DictConfig  # as composed for the whole sweep

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.hydra_context, self.task_function = hydra_context, task_function
        self.loader = hydra_context.config_loader
        self.folder = Path(str(config.hydra.sweep.dir)).resolve()
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )
        self.config, self.started = config, 0
        sweep = config.hydra.sweep
        if OmegaConf.is_interpolation(sweep, "subdir") or sweep.subdir != "auto":
            raise UsageError("hydra.sweep.subdir is fixed: a job's folder follows its overrides.")

    def parse(self, params: Mapping[str, str], arguments: Sequence[str]) -> list[Override]:
        typed = [*(f"{key}={value}" for key, value in params.items()), *arguments]
        return OverridesParser.create(self.loader).parse_overrides(typed)

    def check(self, jobs: Sequence[Sequence[str]]) -> None:
        """Raises if every job has a mistake. Otherwise each is recorded when its job runs."""
        compose = cache(lambda job: self.loader.load_sweep_config(self.config, list(job)))
        is_group = cache(lambda key: bool(self.loader.get_group_options(key)))
        # Whether a job composes at all depends only on the options that it chooses.
        by_options = {tuple(o for o in job if is_group(key_of(o))): job for job in jobs[::-1]}
        for job in by_options.values():
            compose(tuple(job))
        mistakes = []
        for config in map(compose, map(tuple, jobs)):
            try:
                config.hydra.runtime.output_dir = str(self.folder)
                HydraConfig.instance().set_config(config)
                plan = make_plan(config, config.hydra, self.folder)
                if "submitit" in type(self.launcher).__module__:
                    check_targets(plan.graph_to_build())  # before the jobs wait in a queue
                return
            except UsageError as error:
                mistakes.append(error)
        raise mistakes[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Locks the sweep's folder, and passes a stop signal on to its jobs."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(self.folder / ".lock")) is None:
            raise UsageError(f"{self.folder} is in use by a live sweep.")
        control, is_over = self.folder / CONTROL, threading.Event()

        def pass_on_signals() -> None:
            while not is_over.wait(0.05):
                if signals.received:
                    return ask_to_stop(self.folder, signals.received)

        with lock:
            for name in (CONTROL, ".submitit", "experiment"):
                own_folder(self.folder / name)
            shutil.rmtree(control, ignore_errors=True)
            write_text(self.folder / "multirun.yaml", OmegaConf.to_yaml(self.config))
            watcher = threading.Thread(target=pass_on_signals, daemon=True)
            watcher.start()
            try:
                yield
            finally:
                is_over.set()
                watcher.join()
                shutil.rmtree(control, ignore_errors=True)

    def launch(self, jobs: Sequence[Sequence[str]], unnamed: Sequence[str] = ()) -> list[Run]:
        """Every job also gets the `unnamed` overrides, which don't count for its folder's name."""
        names = [folder_name(each) for each in jobs]
        named = [
            [*each, *unnamed, f"hydra.sweep.subdir='{name}'"]
            for each, name in zip(jobs, names, strict=True)
        ]
        for name in names:
            own_folder(self.folder / name)
        assert self.launcher
        run = self._launch_here if is_basic_launcher(self.launcher) else self.launcher.launch
        for returned in run(named, self.started):
            with suppress(JobFailed):
                value_of(returned)  # raises what no job could record
        self.started += len(jobs)
        signals.note(asked_to_stop(self.folder))
        return [self.run_in(name) for name in names]

    def run_in(self, name: str) -> Run:
        return Run(self.folder / name, missing_ok=True)  # a stopped sweep leaves jobs out

    def _launch_here(self, jobs: Sequence[list[str]], first_number: int) -> Iterator[JobReturn]:
        """Like Hydra's basic launcher, but it stops when asked.

        Composing a config is slow, so that happens while the job before runs.
        """
        keys = ("hydra.sweep.dir", "hydra.sweep.subdir")
        assert self.hydra_context

        @lru_cache(maxsize=1)
        def compose(index: int) -> DictConfig:
            return self.loader.load_sweep_config(self.config, jobs[index])

        def compose_ahead(index: int) -> None:
            if index < len(jobs):
                with suppress(Exception):  # it is raised again in that job's turn
                    compose(index)

        for index in range(len(jobs)):
            config = compose(index)
            config.hydra.job.id = config.hydra.job.num = first_number + index
            task = self.task_function
            if task is run_in_sweep:  # a script with its own @hydra.main has another
                task = partial(run_in_sweep, meanwhile=partial(compose_ahead, index + 1))
            yield run_job(task, config, *keys, self.hydra_context)
            if signals.received or asked_to_stop(self.folder):
                return

    def conclude(self, jobs: Sequence[Run], needs_all: bool = True) -> Outcome:
        """Runs the extras' last steps. `needs_all` makes one failed job fail the sweep."""
        if share_a_mistake(jobs):  # the first job has reported it, and a table would bury that
            for job in jobs:
                shutil.rmtree(job.folder, ignore_errors=True)  # or it would clutter every report
            return Outcome("failed", is_mistake=True)
        results = [job.result for job in jobs]
        finished = sum(result.get("status") == "finished" for result in results)
        place = printable(short_path(self.folder))
        log.info("\n%d of %d jobs have finished in %s", finished, len(jobs), place)
        if not is_evaluation(self.config) and any(results):
            extras.after_sweep(self.folder)
        if signals.received:
            log.info("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", place)
            return Outcome("interrupted", signum=signals.received)
        # A job that its folder refused has failed, whatever that folder's result says.
        is_whole = finished == len(jobs) and not (self.folder / CONTROL / "failed").exists()
        if finished == len(jobs) and not is_whole:
            log.error("Some jobs were refused, see above. Their folders keep the earlier results.")
        return Outcome("finished" if is_whole or (finished and not needs_all) else "failed")
