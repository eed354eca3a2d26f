"""Starts a job's ranks: in this process, in new ones, or as those that a cluster has started."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torchbed.app.launch import cluster, forkserver, supervisor
from torchbed.app.launch.deadline import StopDeadline, enforcing
from torchbed.app.launch.rank import Job, run_as_rank
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.utils.errors import SystemFault
from torchbed.utils.nested import is_below, nodes
from torchbed.utils.settings import is_one_process, time_limits

# Other people's modules may touch CUDA on import, which rules out forking.
_SAFE_TO_PRELOAD = ("torchbed", "torchvision", "torchmetrics")


def join_cluster(trainer: Mapping[str, Any], folder: Path) -> Outcome | None:
    """Meets the other ranks that torchrun or srun has started. Returns a failure to do so."""
    if cluster.world_size() > 1:
        limits = time_limits(trainer)
        try:
            with enforcing(StopDeadline(limits.stop_seconds, folder), Outcome.report):
                cluster.join(folder.parent, limits.timeout_seconds)
        except SystemFault as error:  # Every rank reports, since each has its own interface.
            (outcome := outcome_of(error)).report()
            return outcome
    return None


def launch(plan: Plan, job: Job, conclude: Callable[[Outcome], None], **apart: Any) -> Outcome:
    """Runs `job` on each rank. `conclude` gets the outcome if this process has to end with it.

    With arguments for the supervisor in `apart`, a single rank gets a process of its own too.
    """
    try:
        ranks = _count_ranks(plan.graph()["trainer"])
    except Exception as error:
        return outcome_of(error)
    deadline = StopDeadline(time_limits(plan.config["trainer"]).stop_seconds, plan.folder)
    work = partial(run_as_rank, plan, job)
    if ranks > 1 or (apart and cluster.world_size() == 1):
        context = forkserver.process_context(slow_imports(plan))
        return supervisor.run_ranks(work, ranks, context, deadline, **apart)
    with enforcing(deadline, conclude):
        forkserver.preload_here(slow_imports(plan))
        return work("env://")


def _count_ranks(trainer: Mapping[str, Any]) -> int:
    """Returns how many processes the job needs from this one."""
    accelerator, asked = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
    if asked == 1 or is_one_process(trainer.get("strategy", "ddp")) or cluster.world_size() > 1:
        return 1
    if accelerator == "cpu" and isinstance(asked, int):
        return max(asked, 1)
    from torchbed.engine import devices

    return len(devices.find_devices(accelerator, asked))


def slow_imports(plan: Plan) -> list[str]:
    targets = [str(node.get("_target_")) for _, node in nodes(plan.config)]
    modules = [name.rpartition(".")[0] for name in targets if is_below(name, _SAFE_TO_PRELOAD)]
    is_alone = plan.config.get("mode") and not plan.sweep  # A lone evaluation gains nothing.
    warm_up = [] if is_alone else ["torchbed.app.launch.warm_up"]
    return ["torchbed.app.cli", "torchbed.app.recorder", *modules, *warm_up]
