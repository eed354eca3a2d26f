"""A job inside a sweep, in whichever process the launcher runs it."""

import hashlib
import os
import signal
import sys
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing import parent_process
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchbed.app import cluster, job, launch
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.files import is_first, try_lock, write_json, write_text

CONTROL = ".control"  # a folder through which a sweep and its jobs talk, also across machines


def run_in_sweep(composed: DictConfig) -> float:
    """Hydra's task function in a sweep. It returns the optimized metric."""
    hydra = HydraConfig.get()
    sweep, launcher = Path(hydra.runtime.output_dir).parent, str(hydra.launcher._target_)
    requeue = signal.getsignal(signal.SIGUSR2) if "submitit" in launcher else None
    signals.listen()
    owner = os.getppid() if parent_process() else None

    def stop_signal() -> int:
        is_orphan = owner is not None and os.getppid() != owner
        return signals.received or asked_to_stop(sweep) or signal.SIGTERM * is_orphan

    def execute(plan: Plan) -> Outcome:
        if cluster.world_size() > 1:
            return launch.execute(plan)
        with ExitStack() as stack:
            try:
                ranks = launch.count_ranks(plan)
            except UsageError as error:
                return outcome_of(error)
            wants_gpu = "joblib" in launcher and plan.config["trainer"].get("devices") == 1
            variables = _own_gpu(sweep, plan, stack) if wants_gpu else {}
            # Always in a process of its own, so that nothing leaks from job to job.
            return launch.in_children(plan, ranks, stop_signal, variables)

    def report(outcome: Outcome) -> None:
        digest = hashlib.sha256(outcome.error.encode(errors="replace")).hexdigest()
        if outcome.error and is_first(sweep / CONTROL / digest):
            outcome.report()

    if signum := stop_signal():
        outcome = Outcome("interrupted", signum=signum)
        with suppress(OSError):
            os.rmdir(hydra.runtime.output_dir)
    else:
        outcome = job.run(composed, execute, report)
    if outcome.signum and callable(requeue) and not asked_to_stop(sweep):
        if outcome.signum == signal.SIGUSR2:
            requeue(outcome.signum, None)
        sys.exit(outcome.exit_code)  # with no result, submitit waits for the requeued job
    if outcome.signum:
        write_text(sweep / CONTROL / "stop", str(outcome.signum))
    if outcome.status == "failed":
        _record_unplanned(Path(hydra.runtime.output_dir), outcome)
    score = outcome.result.get("metrics", {}).get(outcome.result.get("optimized_metric"))
    return float("nan") if score is None else score


def _record_unplanned(folder: Path, outcome: Outcome) -> None:
    """A job that failed before it had a config, or that its folder refused."""
    is_first(folder.parent / CONTROL / "failed")
    if not (folder / "config.yaml").exists():
        result = {"status": "failed", "metrics": {}, "global_step": 0, "error": outcome.error}
        write_json(folder / "result.json", {**result, "is_mistake": outcome.is_mistake})


def asked_to_stop(sweep: Path) -> int:
    try:
        return int((sweep / CONTROL / "stop").read_text())
    except OSError:
        return 0


def _own_gpu(sweep: Path, plan: Plan, stack: ExitStack) -> dict[str, str]:
    """Holds a GPU that no other job has, or else one that the fewest have."""
    if plan.config["trainer"].get("accelerator") not in ("auto", "gpu"):
        return {}
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        import torch

        visible = ",".join(map(str, range(torch.cuda.device_count())))
    (sweep / CONTROL).mkdir(exist_ok=True)
    gpus = [gpu for gpu in visible.split(",") if gpu]
    for slot in count() if gpus else ():
        if lock := try_lock(sweep / CONTROL / f"slot-{slot}"):
            stack.enter_context(lock)
            return {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]}
    return {}
