"""Executes a plan, in this process or on ranks: each seeds itself, builds the graph and runs it."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import chdir, nullcontext
from functools import partial
from typing import Any

from torchbed.app import logs
from torchbed.app.config.build import build
from torchbed.app.config.checks import check_targets
from torchbed.app.config.masking import masks_of
from torchbed.app.launch import cluster, forkserver, supervisor
from torchbed.app.launch.deadline import StopDeadline, enforcing
from torchbed.app.launch.outcome import Outcome, outcome_of
from torchbed.app.run.plan import Plan
from torchbed.utils import imports, signals
from torchbed.utils.nested import is_below, nodes
from torchbed.utils.settings import is_one_process, time_limits
from torchbed.utils.text import redact

log = logging.getLogger(__name__)

Conclude = Callable[[Outcome], None]

# Not other people's modules: many touch CUDA on import, which rules out forking.
_SAFE_TO_PRELOAD = ("torchbed", "torchvision", "torchmetrics")
_ALWAYS_PRELOADED = ("torchbed.app.cli", "torchbed.app.launch.rank", "torchbed.app.run.record")


def execute(plan: Plan, conclude: Conclude) -> Outcome:
    """`conclude` records the outcome of a job that has to be ended together with this process."""
    try:
        ranks = count_ranks(plan)
    except Exception as error:
        return outcome_of(error)
    if ranks > 1:
        return execute_on_ranks(plan, ranks)
    with enforcing(_deadline(plan), conclude):
        forkserver.preload_here(_slow_imports(plan))
        return _work(plan, "env://")


def execute_on_ranks(
    plan: Plan,
    ranks: int,
    stop_signal: Callable[[], int] = lambda: signals.received,
    variables: Mapping[str, str] = {},
    meanwhile: Callable[[], None] | None = None,
) -> Outcome:
    context = forkserver.process_context(_slow_imports(plan))
    work, deadline = partial(_work, plan), _deadline(plan)
    return supervisor.run_ranks(work, ranks, context, stop_signal, variables, meanwhile, deadline)


def count_ranks(plan: Plan) -> int:
    """How many processes the job needs this one to start. With 1, it may be this one itself."""
    trainer = plan.graph()["trainer"]
    accelerator, asked = trainer.get("accelerator", "auto"), trainer.get("devices", 1)
    if asked == 1 or is_one_process(trainer.get("strategy", "ddp")) or cluster.world_size() > 1:
        return 1
    if accelerator == "cpu" and isinstance(asked, int):
        return max(asked, 1)
    from torchbed.engine import devices

    return len(devices.find_devices(accelerator, asked))


def _deadline(plan: Plan) -> StopDeadline:
    return StopDeadline(time_limits(plan.config["trainer"]).stop_seconds, plan.folder)


def _work(plan: Plan, init_method: str) -> Outcome:
    from torchbed.app.launch.rank import run_as_rank  # loads torch, which a supervisor doesn't need

    imports.as_read.update(plan.files_read | imports.as_read)  # for the snapshot
    logs.hide(masks := masks_of(plan.config))
    sys.argv[:] = [redact(argument, masks) for argument in sys.argv]  # trackers record the command
    job = partial(_build_and_run, plan)
    timeout = time_limits(plan.config["trainer"]).timeout_seconds
    with chdir(plan.folder) if plan.chdir else nullcontext():
        return run_as_rank(job, init_method, plan.folder / "train.log", plan.verbose, timeout)


def _build_and_run(plan: Plan) -> dict[str, Any]:
    from torchbed.engine import seed_everything
    from torchbed.engine.distributed import Ranks
    from torchbed.engine.lightning_habits import explaining_lightning_errors

    log.debug("Config: %s", plan.config)
    graph = plan.graph_to_build()
    check_targets(graph)
    seed_everything(plan.config["seed"])
    # A user's Dataset may download or write a cache while it is constructed.
    has_datasets = any("_target_" in node for key, node in nodes(graph["data"]) if key)
    lock_name = str(graph["data"].get("train"))
    lock = Ranks().first_on_machine(lock_name) if has_datasets else nullcontext()
    with lock, explaining_lightning_errors():
        root = build(graph)
    return root.run(plan)  # `Experiment.run` or `Evaluation.run`


def _slow_imports(plan: Plan) -> list[str]:
    targets = [str(node.get("_target_")) for _, node in nodes(plan.config)]
    modules = [
        target.rpartition(".")[0] for target in targets if is_below(target, _SAFE_TO_PRELOAD)
    ]
    return [*_ALWAYS_PRELOADED, *modules, *plan.slow_imports]
