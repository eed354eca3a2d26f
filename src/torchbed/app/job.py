"""One job, from Hydra's call to its `result.json`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchbed.app import cluster, launch, logs
from torchbed.app.outcome import Outcome, outcome_of
from torchbed.app.plan import Plan, make_plan, meet_folder
from torchbed.app.summary import sum_up
from torchbed.utils.errors import UsageError
from torchbed.utils.files import is_first, remove_leftovers, try_lock
from torchbed.utils.runs import read_result
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def run_alone(composed: DictConfig) -> Outcome:
    """Hydra's task function outside a sweep."""
    return run(composed, launch.execute)


def run(
    composed: DictConfig,
    execute: Callable[[Plan], Outcome],
    report: Callable[[Outcome], None] = Outcome.report,
) -> Outcome:
    hydra: DictConfig = HydraConfig.get()  # type: ignore[assignment]
    made = Path(hydra.runtime.output_dir)
    logs.set_up(hydra.verbose, cluster.rank() == 0)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, made)
        cluster.join(made.parent)
        claimed: Plan | Outcome | None = None
        if cluster.rank() == 0:
            try:
                claimed = _claim(make_plan(composed, hydra, cluster.first_folder(made)), stack)
            except Exception as error:
                claimed = outcome_of(error)
                report(claimed)
        plan = cluster.from_main(claimed)
        if isinstance(plan, Outcome):
            return plan
        if plan.folder != made.resolve():
            _remove_if_empty(made)  # now, in case this process is killed
        if plan.is_done:
            log.info("%s has finished already.", printable(plan.folder))
            outcome = Outcome("finished", read_result(plan.folder) or {})
        else:
            outcome = execute(plan)
            if not _speaks_for_all(plan, outcome):
                return outcome
            _record(plan, outcome, report, stack)
        # A sweep says for itself how it continues.
        if outcome.status != "interrupted" or hydra.mode.name != "MULTIRUN":
            sum_up(plan, outcome)
        return outcome


def _claim(plan: Plan, stack: ExitStack) -> Plan:
    """Locks the folder until the stack closes."""
    try:
        plan.folder.mkdir(parents=True, exist_ok=True)
        is_new = not (plan.folder / ".lock").exists()
        lock = try_lock(plan.folder / ".lock")
    except OSError as error:
        raise UsageError(f"Could not write to {plan.folder}: {error.strerror}.") from error
    if lock is None:
        raise UsageError(
            f"{plan.folder} is in use by a live run. Stop it, or choose another folder."
        )
    stack.enter_context(lock)
    if is_new:
        stack.callback(_undo_claim, plan)
    meet_folder(plan)
    if not plan.is_done:
        for folder in (plan.folder, plan.folder / "checkpoints"):
            remove_leftovers(folder)
    return plan


def _undo_claim(plan: Plan) -> None:
    """A job that never began leaves nothing behind."""
    if not _has_begun(plan):
        with suppress(OSError):
            (plan.folder / ".lock").unlink()
            if not (plan.folder / "config.yaml").exists():
                (plan.folder / "train.log").unlink()
        _remove_if_empty(plan.folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _has_begun(plan: Plan) -> bool:
    with suppress(UsageError):
        return (read_result(plan.folder) or {}).get("start_id") == plan.start_id
    return False


def _speaks_for_all(plan: Plan, outcome: Outcome) -> bool:
    """Among ranks that others started: the first to fail, since the rest fail by its loss."""
    if cluster.world_size() > 1 and outcome.status == "failed":
        return is_first(plan.folder / f".failed-{plan.start_id}.partial")
    return cluster.rank() == 0


def _record(
    plan: Plan, outcome: Outcome, report: Callable[[Outcome], None], stack: ExitStack
) -> None:
    """A start that never began doesn't touch an earlier result, and a mistake leaves none."""
    begun = _has_begun(plan)
    in_sweep = HydraConfig.get().mode.name == "MULTIRUN"  # type: ignore[union-attr]
    is_saved = any(plan.folder.glob("checkpoints/*.ckpt"))
    if begun or not (is_saved or (outcome.is_mistake and not in_sweep)):
        stack.enter_context(logs.also_to(plan.folder / "train.log"))
        entries: dict[str, Any] = dict(read_result(plan.folder) or {}) if begun else {}
        entries.update(outcome.result, status=outcome.status)
        if outcome.error:
            entries.update(error=outcome.error, is_mistake=outcome.is_mistake)
        try:
            if not begun:
                plan.write_config()
            plan.write_result(**entries)
        except UsageError as error:
            outcome.status, outcome.error = "failed", outcome.error or str(error)
    report(outcome)
