"""Many jobs from one command: what a grid and a search share."""

import copy
import hashlib
import logging
import re
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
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
from omegaconf import DictConfig, OmegaConf, open_dict

from torchbed import extras, migrate
from torchbed.app import hydra_compat
from torchbed.app.checks import check_targets
from torchbed.app.commands import short_path
from torchbed.app.drift import warn_of_old_results
from torchbed.app.job import make_plan
from torchbed.app.logs import CONTROL
from torchbed.app.outcome import JobFailed, Outcome
from torchbed.app.overrides import key_of, options_of
from torchbed.app.plan import Plan
from torchbed.app.sweep_job import ask_to_stop, asked_to_stop, run_in_sweep
from torchbed.app.working_copy import moved, working_copy
from torchbed.utils import signals, sources
from torchbed.utils.errors import UsageError
from torchbed.utils.files import try_lock, write_text
from torchbed.utils.links import own_folder
from torchbed.utils.runs import Run

log = logging.getLogger(__name__)

Job = Sequence[str]  # its overrides


class Sweep(Sweeper):
    """A subclass's `sweep` calls `check`, and then `launch` and `conclude` while `running`."""

    config: DictConfig  # as composed for the whole sweep
    hydra_context: HydraContext
    swept: Sequence[str] = ()  # These keys tell the jobs apart on the screen.

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.hydra_context, self.task, self.config = hydra_context, task_function, config
        self.loader, sweep = hydra_context.config_loader, config.hydra.sweep
        self.folder = Path(str(sweep.dir)).resolve()
        with open_dict(launcher := config.hydra.launcher):  # Its class doesn't take these.
            self.waits = launcher.pop("wait", True)
            self.retries_failed = launcher.pop("retry_failed", False)
        if not self.waits:
            extras.refuse_deleted("hydra.launcher.wait")
        self._launched = 0
        self._waiting: dict[str, Job] = {}  # These have no line on the screen yet.
        self._printing = threading.Lock()
        if OmegaConf.is_interpolation(sweep, "subdir") or sweep.subdir != "auto":
            raise UsageError("hydra.sweep.subdir is fixed: a job's folder follows its overrides.")

    def parse(self, params: Mapping[str, str], arguments: Sequence[str]) -> list[Override]:
        typed = [*(f"{key}={value}" for key, value in params.items()), *arguments]
        return OverridesParser.create(self.loader).parse_overrides(typed)

    def check(self, jobs: Sequence[Job]) -> Plan:
        """Returns the plan of the first job without a mistake, and raises if there is none.

        The others' mistakes are recorded when their jobs run.
        """
        compose = cache(lambda job: self.loader.load_sweep_config(self.config, list(job)))
        is_group = cache(lambda key: bool(options_of(key, self.loader)))
        # Whether a job composes at all depends only on the options that it chooses.
        by_options = {tuple(x for x in job if is_group(key_of(x))): job for job in jobs[::-1]}
        for job in by_options.values():
            compose(tuple(job))
        mistakes = []
        for config in map(compose, map(tuple, jobs)):
            try:
                config.hydra.runtime.output_dir = str(self.folder)
                HydraConfig.instance().set_config(config)
                plan = make_plan(config, config.hydra, self.folder)
                if "submitit" in config.hydra.launcher._target_:
                    check_targets(plan.graph_to_build())  # The jobs may wait long in a queue.
                return plan
            except UsageError as error:
                mistakes.append(error)
        raise mistakes[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Locks the sweep's folder, copies the code for its jobs, and watches those."""
        if not self.waits:
            raise UsageError(
                "Only a grid can go on without waiting. Leave out hydra.launcher.wait."
            )
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(0.05):
                self._log_ended_jobs()
                if signals.received and not asked_to_stop(self.folder):
                    ask_to_stop(self.folder, signals.received)

        with self.locked(), self.copying_code():
            shutil.rmtree(self.folder / CONTROL, ignore_errors=True)
            log.info("Each job has its train.log in a folder in %s", short_path(self.folder))
            (watcher := threading.Thread(target=watch, daemon=True)).start()
            try:
                yield
            finally:
                is_over.set()
                watcher.join()
                shutil.rmtree(self.folder / CONTROL, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the sweep's folder, and keeps other commands out of it."""
        held = Run(self.folder, missing_ok=True)
        if held.checkpoints or (self.config.get("mode") and any(self.folder.glob("*/checkpoints"))):
            raise UsageError(f"{self.folder} holds a run. Choose another hydra.sweep.dir.")
        self.folder.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(self.folder / ".lock")) is None:
            raise UsageError(f"{self.folder} is in use by a live sweep.")
        with lock:
            for name in (CONTROL, ".submitit", "experiment"):
                own_folder(self.folder / name)
            write_text(self.folder / "multirun.yaml", OmegaConf.to_yaml(self.config))
            if not self.config.get("mode"):
                warn_of_old_results(path.parent for path in self.folder.glob("*/result.json"))
            yield

    @contextmanager
    def copying_code(self, keep: bool = False) -> Iterator[Path | None]:
        """The jobs that start in this block run a copy of the code. `keep` lets it outlive that."""
        data = OmegaConf.select(self.config, "paths.data_dir", throw_on_resolution_failure=False)
        # A script with its own @hydra.main has another task, which runs in this process.
        is_own_task = self.task is run_in_sweep
        with working_copy([self.folder, data], keep) if is_own_task else nullcontext() as code:
            if code:
                path = copy.deepcopy(self.loader.get_search_path())
                for each in path.get_path():
                    if "://" not in (folder := each.path.removeprefix("file://")):
                        each.path = f"file://{moved(folder, sources.ROOT, code)}"
                self.hydra_context.config_loader = hydra_compat.ConfigLoaderImpl(path)
            yield code

    def launch(self, jobs: Mapping[str, Job], unnamed: Job = ()) -> list[Run]:
        """Runs the jobs, each in the folder of its name. All get the `unnamed` overrides too."""
        typed = [self.placed([*job, *unnamed], name) for name, job in jobs.items()]
        self._waiting = dict(jobs)
        is_basic = self.config.hydra.launcher._target_.endswith(".BasicLauncher")
        launch: Any = self._launch_here if is_basic else self.make_launcher().launch
        for returned in launch(typed, self._launched):
            self._log_ended_jobs()
            with suppress(JobFailed):
                hydra_compat.value_of(returned)  # This raises what no job could record.
        self._launched += len(jobs)
        signals.note(asked_to_stop(self.folder))
        return [self.run_in(name) for name in jobs]

    def placed(self, job: Job, name: str) -> list[str]:
        """Returns the overrides that run the job in the folder of this name."""
        own_folder(self.folder / name)
        return [*job, f"hydra.sweep.subdir='{name}'"]

    def make_launcher(self) -> Any:
        return Plugins.instance().instantiate_launcher(self.hydra_context, self.task, self.config)

    def run_in(self, name: str) -> Run:
        return Run(self.folder / name, missing_ok=True)  # A stopped sweep leaves jobs out.

    def conclude(self, jobs: Sequence[Run], needs_all: bool = True) -> Outcome:
        """Runs the extras' last steps. `needs_all` makes one failed job fail the sweep."""
        if share_a_mistake(jobs):  # The first job has reported it, and a table would bury that.
            for job in jobs:
                shutil.rmtree(job.folder, ignore_errors=True)  # It would clutter every report.
            return Outcome("failed", is_mistake=True)
        results = [job.result for job in jobs]
        finished = sum(result.get("status") == "finished" for result in results)
        place = short_path(self.folder)
        log.info("\n%d of %d jobs have finished in %s", finished, len(jobs), place)
        if any(results) and self.config.get("mode") in (None, "test", "validate"):
            extras.after_sweep(self.folder)
        if signals.received:
            log.info("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", place)
            return Outcome("interrupted", signum=signals.received)
        # A job that its folder refused has failed, whatever that folder's result says.
        is_whole = finished == len(jobs) and not (self.folder / CONTROL / "failed").exists()
        if finished == len(jobs) and not is_whole:
            log.error("Some jobs were refused, see above. Their folders keep the earlier results.")
        return Outcome("finished" if is_whole or (finished and not needs_all) else "failed")

    def _launch_here(self, jobs: Sequence[list[str]], first_number: int) -> Iterator[JobReturn]:
        """Like Hydra's basic launcher, but it stops when asked, and composes while a job runs."""

        @lru_cache(maxsize=1)
        def compose(index: int) -> DictConfig:
            return self.hydra_context.config_loader.load_sweep_config(self.config, jobs[index])

        def compose_ahead(index: int) -> None:
            with suppress(Exception):  # It is raised again in that job's turn, if there is one.
                compose(index)

        for index in range(len(jobs)):
            config, task = compose(index), self.task
            config.hydra.job.id = config.hydra.job.num = first_number + index
            if task is run_in_sweep:
                task = partial(run_in_sweep, meanwhile=partial(compose_ahead, index + 1))
            yield run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self.hydra_context)
            if signals.received or asked_to_stop(self.folder):
                return

    def _log_ended_jobs(self) -> None:
        with self._printing:
            for path in list(self.folder.glob(f"{CONTROL}/*.ended")):
                if (job := self._waiting.pop(path.stem, None)) is not None:
                    ending = path.read_text(encoding="utf-8")
                    log.info("%s  %s", self.label(job), ending, extra={"of_sweep": True})
                path.unlink(missing_ok=True)

    def label(self, job: Job) -> str:
        """Returns the job's swept values, under the last parts of their keys if those differ."""
        names = [key.rpartition(".")[2] for key in self.swept]
        names = names if len(set(names)) == len(names) else list(self.swept)
        values = {key_of(each): each.partition("=")[2] for each in job}
        label = " ".join(f"{x}={values.get(key)}" for x, key in zip(names, self.swept, strict=True))
        # Four digits are enough of a number that a search drew.
        label = re.sub(r"(?<==)\d+\.\d{9,}(e-\d+)?", lambda x: f"{float(x[0]):.4g}", label)
        return label or "the job"


def folder_name(job: Job) -> str:
    """It is readable, safe in a shell and bounded. The hash keeps apart what shortening joins."""
    plain = sorted(migrate.first_spelling(override).lstrip("+") for override in job)
    pieces = []
    for key, _, value in (override.partition("=") for override in plain):
        words = (re.split(r"[./]", key)[-1], value[-24:] if "/" in value else value[:12])
        pieces.append("-".join(re.sub(r"[^A-Za-z0-9._-]+", "_", x).strip("_.") for x in words))
    readable = "_".join(sorted(pieces, key=len))[:100].lstrip("-") or "job"
    return f"{readable}_{hashlib.sha256(repr(plain).encode()).hexdigest()[:8]}"


def share_a_mistake(jobs: Sequence[Run]) -> bool:
    """Whether one usage error stopped all the jobs before they had saved anything."""
    results = [{} if job.checkpoints else job.result for job in jobs]
    errors = {result.get("error") for result in results}
    return len(errors) == 1 and all(result.get("is_mistake") for result in results)
