"""A job inside a sweep, in whichever process the launcher runs it."""

import hashlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing import parent_process
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchbed.app.launch import cluster
from torchbed.app.launch.outcome import JobFailed, Outcome, outcome_of
from torchbed.app.run.execute import Conclude, count_ranks, execute, execute_on_ranks
from torchbed.app.run.folder import remove_if_empty
from torchbed.app.run.job import run_job
from torchbed.app.run.plan import Plan
from torchbed.app.sweep.folders import CONTROL, ask_to_stop, asked_to_stop
from torchbed.utils import signals
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import is_first, try_lock, write_json

log = logging.getLogger(__name__)


def run_in_sweep(composed: DictConfig, meanwhile: Callable[[], None] | None = None) -> float:
    """Hydra's task function in a sweep. It returns the optimized metric.

    `meanwhile` is called once the job's processes run, when this one would only wait.
    """
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    sweep, launcher = folder.parent, str(hydra.launcher._target_)
    # submitit's handler requeues the job. It is called below, once the job has saved.
    requeue = signal.getsignal(signal.SIGUSR2) if "submitit" in launcher else None
    signals.listen()
    parent_pid = os.getppid() if parent_process() else None

    def stop_signal() -> int:
        is_orphan = parent_pid is not None and os.getppid() != parent_pid
        return signals.received or asked_to_stop(sweep) or (signal.SIGTERM if is_orphan else 0)

    def execute_apart(plan: Plan, conclude: Conclude) -> Outcome:
        plan.job_callback = hydra.sweeper.get("job_callback")
        if cluster.world_size() > 1:
            return execute(plan, conclude)
        with ExitStack() as stack:
            try:
                ranks = count_ranks(plan)
            except UsageError as error:
                return outcome_of(error)
            wants_gpu = "joblib" in launcher and plan.config["trainer"].get("devices") == 1
            variables = _reserve_gpu(sweep, plan, stack) if wants_gpu else {}
            # Always in a process of its own, so that nothing leaks from job to job.
            return execute_on_ranks(plan, ranks, stop_signal, variables, meanwhile)

    def report_once(outcome: Outcome) -> None:
        digest = hashlib.sha256(outcome.error.encode(errors="replace")).hexdigest()
        if outcome.error and is_first(sweep / CONTROL / digest):
            outcome.report()

    if signum := stop_signal():
        outcome = Outcome("interrupted", signum=signum)
        remove_if_empty(folder)
    else:
        outcome = run_job(composed, execute_apart, report_once)
    if outcome.signum and callable(requeue) and not asked_to_stop(sweep):
        if outcome.signum == signal.SIGUSR2:
            requeue(outcome.signum, None)
        sys.exit(outcome.exit_code)  # with no result, submitit waits for the requeued job
    if outcome.signum:
        ask_to_stop(sweep, outcome.signum)
    if outcome.status == "failed":
        _record_unplanned(folder, outcome)
    if outcome.status not in ("finished", "pruned"):
        raise JobFailed(outcome)  # for Hydra's callbacks
    score = outcome.result.get("metrics", {}).get(outcome.result.get("optimized_metric"))
    return float("nan") if score is None else score


def _record_unplanned(folder: Path, outcome: Outcome) -> None:
    """A job that failed before it had a config, or that its folder refused."""
    is_first(folder.parent / CONTROL / "failed")
    if not (folder / "config.yaml").exists():
        result = {"status": "failed", "metrics": {}, "global_step": 0, **outcome.error_entries()}
        with suppress(SystemFault):  # the job has met that fault too, and reported it
            write_json(folder / "result.json", result)


def _reserve_gpu(sweep: Path, plan: Plan, stack: ExitStack) -> dict[str, str]:
    """Until the stack closes, reserves a free GPU, or else the least used."""
    if plan.config["trainer"].get("accelerator") not in ("auto", "gpu"):
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        from torchbed.engine.devices import survey_gpus

        visible = ",".join(map(str, survey_gpus()[0]))
    (sweep / CONTROL).mkdir(exist_ok=True)
    gpus = [gpu for gpu in visible.split(",") if gpu]
    if not gpus:
        return {}
    for slot in count():
        if lock := try_lock(sweep / CONTROL / f"slot-{slot}"):
            stack.enter_context(lock)
            break
    if slot >= len(gpus) and is_first(sweep / CONTROL / "shared-gpu"):
        log.warning(
            "Jobs share the %d GPU(s). Lower hydra.launcher.n_jobs to avoid that.", len(gpus)
        )
    return {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]}
