"""One job, from its composed config to its `result.json`: plan, lock, build, run and record."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchbed.app import checks, logs, record
from torchbed.app.changes import changed_settings
from torchbed.app.drift import warn_of_old_results
from torchbed.app.evaluation import EvaluationPlan
from torchbed.app.graph import build
from torchbed.app.launch import cluster, start
from torchbed.app.masking import masks_of
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan
from torchbed.utils import snapshot
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import is_first, remove_if_empty, remove_leftovers, try_lock
from torchbed.utils.links import own_folder
from torchbed.utils.nested import lookup, nodes
from torchbed.utils.text import redact

log = logging.getLogger(__name__)


def run_job(composed: DictConfig, launch: Callable[..., Outcome] = start.launch) -> Outcome:
    """Hydra calls this for a lone run. A sweep calls it for each job, with its own `launch`."""
    hydra: DictConfig = HydraConfig.get()  # type: ignore[assignment]
    folder = Path(hydra.runtime.output_dir)
    logs.set_up(hydra.verbose, cluster.rank() == 0)
    if hydra.job.chdir:  # Hydra's folder may not be the run's, and is then removed.
        os.chdir(hydra.runtime.cwd)
    with ExitStack() as stack:
        stack.callback(remove_if_empty, folder)
        if failure := start.join_cluster(composed.get("trainer") or {}, folder):
            return failure

        # The main rank plans for all, and holds the folder until the job has ended.
        plan: Any = None  # If planning fails, the ranks get that `Outcome` in its place.
        if cluster.rank() == 0:
            try:
                plan = make_plan(composed, hydra, cluster.first_folder(folder))
                stack.enter_context(claimed(plan))
            except Exception as error:
                plan = outcome_of(error)
                plan.report()
        if isinstance(plan := cluster.from_main(plan), Outcome):
            return plan
        if plan.folder != folder.resolve():
            remove_if_empty(folder)  # This process may be killed before the stack closes.
        if plan.chdir:  # Hydra's callbacks expect to be there.
            stack.callback(lambda: os.chdir(plan.folder if plan.folder.exists() else "."))

        if plan.is_done:
            log.info("%s has finished already.", plan.folder)
            warn_of_old_results([] if plan.sweep else [plan.folder])
            record.log_summary(plan, outcome := Outcome("finished", plan.run.result, is_old=True))
            return outcome
        # `launch` calls `conclude` itself only if a hung job forces it to end this process.
        outcome = launch(plan, partial(build_and_run, plan), partial(conclude, plan))
        conclude(plan, outcome)
        return outcome


def make_plan(composed: DictConfig, hydra: DictConfig, folder: Path) -> Plan:
    plan = (EvaluationPlan if composed.get("mode") else Plan)(composed, hydra, folder)
    logs.hide(masks_of(plan.config))
    return plan


@contextmanager
def claimed(plan: Plan) -> Iterator[None]:
    """Locks the plan's folder. A job that never starts leaves nothing behind."""
    folder = plan.folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_new = not (folder / ".lock").exists()
        tempfile.TemporaryFile(dir=folder).close()  # This fails if the folder is read-only.
        lock = try_lock(folder / ".lock")
    except OSError as error:
        raise SystemFault(
            f"Could not write to {folder}: {error.strerror}. Fix that, or choose another "
            "hydra.run.dir: with ckpt_path, the run goes on there."
        ) from error
    if lock is None:
        raise UsageError(f"{folder} is in use by a live run. Stop it, or choose another folder.")
    with lock:
        try:
            plan.enter_folder()
            if not plan.is_done:
                own_folder(folder / "checkpoints", keep="*.ckpt")
                remove_leftovers(folder)
                remove_leftovers(folder / "checkpoints")
            yield
        finally:
            if is_new and not record.has_started(plan):
                with suppress(OSError):
                    (folder / ".lock").unlink()
                    if not (folder / "config.yaml").exists():
                        (folder / "train.log").unlink()
                remove_if_empty(folder)


def build_and_run(plan: Plan) -> dict[str, Any]:
    """Runs on each rank, and returns the entries for `result.json`."""
    with built(plan) as root:
        return root.run(plan)  # This is `Experiment.run` or `Evaluation.run`.


@contextmanager
def built(plan: Plan) -> Iterator[Any]:
    """Seeds this rank, and yields the root of the object graph in the job's working directory."""
    from torchbed.engine import rng, seed_everything
    from torchbed.engine.distributed import Ranks
    from torchbed.engine.lightning_habits import explaining_lightning_errors
    from torchbed.tasks.configured import needs_of_metrics

    logs.hide(masks := masks_of(plan.config))
    sys.argv[:] = [redact(argument, masks) for argument in sys.argv]  # Trackers record these.
    log.debug("Config: %s", plan.config)
    with chdir(plan.folder) if plan.chdir else nullcontext():
        snapshot.composed.update(plan.yaml_files)
        snapshot.read_imported()  # An edit before this point can't concern the imports below.
        graph = plan.graph_to_build()
        checks.check_targets(graph)  # This imports the user's code.
        snapshot.read_imported()  # Building may take minutes, in which the user may edit it.
        seed_everything(plan.config["seed"])
        # A user's Dataset may download or write a cache while it is constructed.
        has_datasets = any("_target_" in node for key, node in nodes(graph["data"]) if key)
        lock = Ranks().first_on_machine(str(lookup(graph, "data.train")))
        (watch := rng.DrawWatch()).start()
        with lock if has_datasets else nullcontext(), explaining_lightning_errors():
            root = build(graph)
        is_users = has_datasets or not graph["data"]["_target_"].startswith("torchbed.")
        root.data.follows_seed |= is_users and watch.has_moved()
        is_scoring = plan.config.get("mode") in (None, "test", "validate")
        if is_scoring and plan.earlier and changed_settings(plan.earlier, plan.config):
            # Only a new run asks the task for its needs, but a metric or a split may be new too.
            root.data.task_needs = needs_of_metrics(root.model.metrics)
        yield root


def conclude(plan: Plan, outcome: Outcome) -> None:
    """Records and reports how the job has ended."""
    is_reporter = cluster.rank() == 0
    if cluster.world_size() > 1 and outcome.status == "failed" and plan.folder.exists():
        # The first rank to fail reports. The others have only lost their connection to it.
        is_reporter = is_first(plan.folder / f".failed-{plan.start_id}.partial")
    if not is_reporter:
        return
    outcome.error = redact(outcome.error, masks_of(plan.config))
    if record.has_started(plan):
        is_kept = True
    elif plan.run.checkpoints or not outcome.has_folder:
        is_kept = False  # An earlier start's result stays, and a deleted folder stays deleted.
    else:
        is_kept = bool(plan.sweep) or not outcome.is_mistake  # A lone run's typo leaves no folder.
    with logs.also_to(plan.folder / "train.log") if is_kept else nullcontext():
        if is_kept:
            record.write_outcome(plan, outcome)
        outcome.report()
        record.log_summary(plan, outcome)
