"""A job inside a sweep, in whichever process the launcher runs it."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing import parent_process
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchbed.app import logs, working_copy
from torchbed.app.job import run_job
from torchbed.app.launch import start
from torchbed.app.logs import CONTROL
from torchbed.app.outcome import JobFailed, Outcome
from torchbed.app.plan import Plan
from torchbed.utils import signals
from torchbed.utils.errors import SystemFault
from torchbed.utils.files import is_first, remove_if_empty, try_lock, write_json, write_text

log = logging.getLogger(__name__)


def run_in_sweep(composed: DictConfig, meanwhile: Callable[[], None] | None = None) -> float:
    """Hydra calls this for each job of a sweep. It returns the optimized metric.

    `meanwhile` is called once the job's processes run, when this one would only wait.
    """
    hydra = HydraConfig.get()
    folder, launcher = Path(hydra.runtime.output_dir), str(hydra.launcher._target_)
    sweep, parent_pid = folder.parent, os.getppid() if parent_process() else None
    # submitit's handler requeues the job. It is called below, once the job has saved.
    requeue = signal.getsignal(signal.SIGUSR2) if "submitit" in launcher else None
    signals.listen()
    working_copy.enter()

    def stop_signal() -> int:
        is_orphan = parent_pid is not None and os.getppid() != parent_pid
        return signals.received or asked_to_stop(sweep) or (signal.SIGTERM if is_orphan else 0)

    def launch(plan: Plan, *arguments: Any) -> Outcome:
        """Each job gets a process of its own, so that nothing leaks from one to the next."""
        with ExitStack() as stack:
            variables = _reserve_gpu(sweep, plan, stack) if "joblib" in launcher else {}
            return start.launch(
                plan, *arguments, stop_signal=stop_signal, variables=variables, meanwhile=meanwhile
            )

    if signum := stop_signal():
        outcome = Outcome("interrupted", signum=signum)
        remove_if_empty(folder)
    else:
        with logs.quiet_in(sweep):
            outcome = run_job(composed, launch)
    if outcome.signum and callable(requeue) and not asked_to_stop(sweep):
        if outcome.signum == signal.SIGUSR2:
            requeue(outcome.signum, None)
        sys.exit(outcome.exit_code)  # With no result, submitit waits for the requeued job.

    metric = outcome.result.get("optimized_metric")
    score = outcome.result.get("metrics", {}).get(metric)
    with suppress(SystemFault):  # The job has met that fault too, and reported it.
        if outcome.signum:
            ask_to_stop(sweep, outcome.signum)
        if outcome.status == "failed":
            is_first(sweep / CONTROL / "failed")
            if not (folder / "config.yaml").exists():  # It failed before it had a config.
                write_json(
                    folder / "result.json", {"metrics": {}, "global_step": 0} | outcome.entries()
                )
        if not signum:
            status = "finished already" if outcome.is_old else outcome.status
            line = status if score is None else f"{status}  {metric} {score:.4f}"
            write_text(sweep / CONTROL / f"{folder.name}.ended", line)
    if outcome.status not in ("finished", "pruned"):
        raise JobFailed(outcome)  # Hydra's callbacks expect that.
    return float("nan") if score is None else score


def ask_to_stop(sweep: Path, signum: int) -> None:
    write_text(sweep / CONTROL / "stop", str(signum))


def asked_to_stop(sweep: Path) -> int:
    """Returns the signal that stops the sweep, or 0."""
    try:
        return int((sweep / CONTROL / "stop").read_text())
    except OSError:
        return 0


def _reserve_gpu(sweep: Path, plan: Plan, stack: ExitStack) -> dict[str, str]:
    """Reserves a free GPU until the stack closes, or else the least used."""
    trainer = plan.config["trainer"]
    if trainer.get("devices") != 1 or trainer.get("accelerator") not in ("auto", "gpu"):
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        from torchbed.engine.devices import survey_gpus

        visible = ",".join(map(str, survey_gpus()[0]))
    if not (gpus := [gpu for gpu in visible.split(",") if gpu]):
        return {}
    for slot in count():
        if lock := try_lock(sweep / CONTROL / f"slot-{slot}"):
            stack.enter_context(lock)
            break
    if slot >= len(gpus):
        log.warning(
            "Jobs share the %d GPU(s). Lower hydra.launcher.n_jobs to avoid that.", len(gpus)
        )
    return {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]}
