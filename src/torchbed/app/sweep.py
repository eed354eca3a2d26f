"""The grid, and what it shares with the search: job folders, stopping and the report."""

import hashlib
import logging
import re
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, run_job
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from torchbed.app import checks
from torchbed.app.outcome import Outcome
from torchbed.app.overrides import key_of
from torchbed.app.plan import make_config
from torchbed.app.summary import short
from torchbed.app.sweep_job import CONTROL, asked_to_stop
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.files import try_lock, write_text
from torchbed.utils.runs import read_result
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

MAX_NAME = 100


def folder_name(overrides: Sequence[str]) -> str:
    """Readable, safe in a shell and bounded. The hash keeps apart what the shortening joins."""
    plain = sorted(override.lstrip("+") for override in overrides)
    pieces = []
    for key, _, value in (override.partition("=") for override in plain):
        words = (re.split(r"[./]", key)[-1], value[-24:] if "/" in value else value[:12])
        pieces.append(
            "-".join(re.sub(r"[^A-Za-z0-9._-]+", "_", word).strip("_.") for word in words)
        )
    readable = "_".join(sorted(pieces, key=len))[:MAX_NAME].lstrip("-") or "job"
    return f"{readable}_{hashlib.sha256(repr(plain).encode()).hexdigest()[:8]}"


def share_a_mistake(folders: Sequence[Path]) -> bool:
    """Whether one error stopped all the jobs before they had anything to lose."""
    if any(next(folder.glob("checkpoints/*.ckpt"), None) for folder in folders):
        return False
    results = [read_result(folder) or {} for folder in folders]
    errors = {result.get("error") for result in results}
    return len(errors) == 1 and all(result.get("is_mistake") for result in results)


class Sweep(Sweeper):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self.hydra_context, self.task_function = hydra_context, task_function
        self.loader = hydra_context.config_loader
        self.folder = Path(str(config.hydra.sweep.dir)).resolve()
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )
        self.settings, self.started = config, 0
        sweep = config.hydra.sweep
        if OmegaConf.is_interpolation(sweep, "subdir") or sweep.subdir != "auto":
            raise UsageError("hydra.sweep.subdir is fixed: a job's folder follows its overrides.")

    def parse(self, params: Mapping[str, str], arguments: Sequence[str]) -> list[Override]:
        typed = [*(f"{key}={value}" for key, value in params.items()), *arguments]
        return OverridesParser.create(self.loader).parse_overrides(typed)

    def check(self, jobs: Sequence[Sequence[str]]) -> None:
        """Raises the mistake that no job is without. Any other is recorded when its job runs."""
        compose = cache(lambda job: self.loader.load_sweep_config(self.settings, list(job)))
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
                plain = make_config(config, config.hydra)[0]
                if "submitit" in type(self.launcher).__module__:
                    checks.check_targets(plain)  # before the jobs wait in a queue
                return
            except UsageError as error:
                mistakes.append(error)
        raise mistakes[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(self.folder / ".lock")) is None:
            raise UsageError(f"{self.folder} is in use by a live sweep.")
        control, is_over = self.folder / CONTROL, threading.Event()

        def pass_on_signals() -> None:
            while not is_over.wait(0.05):
                if signals.received:
                    return write_text(control / "stop", str(signals.received))

        with lock:
            shutil.rmtree(control, ignore_errors=True)
            write_text(self.folder / "multirun.yaml", OmegaConf.to_yaml(self.settings))
            watcher = threading.Thread(target=pass_on_signals, daemon=True)
            watcher.start()
            try:
                yield
            finally:
                is_over.set()
                watcher.join()
                shutil.rmtree(control, ignore_errors=True)

    def launch(self, jobs: Sequence[Sequence[str]]) -> list[Path]:
        """Runs the jobs, and returns their folders."""
        names = [folder_name(each) for each in jobs]
        named = [
            [*each, f"hydra.sweep.subdir='{name}'"] for each, name in zip(jobs, names, strict=True)
        ]
        assert self.launcher
        is_basic = isinstance(self.launcher, BasicLauncher)
        run = self._launch_here if is_basic else self.launcher.launch
        for returned in run(named, self.started):
            returned.return_value  # noqa: B018  (raises what no job could record)
        self.started += len(jobs)
        signals.note(asked_to_stop(self.folder))
        return [self.folder / name for name in names]

    def _launch_here(self, jobs: Sequence[list[str]], first_number: int) -> Iterator[JobReturn]:
        """Like Hydra's basic launcher, but it stops when asked and composes a job ahead."""
        keys = ("hydra.sweep.dir", "hydra.sweep.subdir")
        assert self.hydra_context
        with ThreadPoolExecutor(1) as pool:
            compose = partial(self.loader.load_sweep_config, self.settings)
            upcoming = pool.submit(compose, jobs[0])
            for number, following in enumerate([*jobs[1:], None], first_number):
                config = upcoming.result()
                config.hydra.job.id = config.hydra.job.num = number
                upcoming = pool.submit(compose, following) if following else upcoming
                yield run_job(self.task_function, config, *keys, self.hydra_context)
                if signals.received or asked_to_stop(self.folder):
                    return

    def conclude(self, folders: Sequence[Path], needs_all: bool = True) -> Outcome:
        if share_a_mistake(folders):  # the first job has reported it, and a table would bury that
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)  # or it would clutter every report
            return Outcome("failed", is_mistake=True)
        results = [read_result(folder) or {} for folder in folders]
        finished = sum(result.get("status") == "finished" for result in results)
        if not self.settings.get("mode") and any(results):
            from torchbed.app.report import report

            report([self.folder], self.folder)
        if signals.received:
            place = printable(short(self.folder))
            log.info("Interrupted. To continue, repeat the command with hydra.sweep.dir=%s", place)
            return Outcome("interrupted", signum=signals.received)
        # A job that its folder refused has failed, whatever that folder's result says.
        is_whole = finished == len(folders) and not (self.folder / CONTROL / "failed").exists()
        if finished == len(folders) and not is_whole:
            log.error("Some jobs were refused, see above. The table has their earlier results.")
        return Outcome("finished" if is_whole or (finished and not needs_all) else "failed")


class Grid(Sweep):
    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def sweep(self, arguments: list[str]) -> Outcome:
        parsed = self.parse(self.params, arguments)
        (grid,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        jobs = list({folder_name(each): each for each in grid}.values())
        self.check(jobs)
        with self.running():
            return self.conclude(self.launch(jobs))
