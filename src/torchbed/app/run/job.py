"""One job, from Hydra's call to its `result.json`."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from torchbed.app import logs
from torchbed.app.config.masking import masks_of
from torchbed.app.config.values import is_evaluation
from torchbed.app.launch import cluster
from torchbed.app.launch.deadline import StopDeadline, enforcing
from torchbed.app.launch.outcome import JobFailed, Outcome, outcome_of
from torchbed.app.run.evaluation_plan import EvaluationPlan
from torchbed.app.run.execute import Conclude, execute
from torchbed.app.run.folder import claimed, has_started, remove_if_empty
from torchbed.app.run.plan import Plan
from torchbed.app.run.summary import log_summary
from torchbed.app.run.training_plan import TrainingPlan
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import is_first
from torchbed.utils.settings import time_limits
from torchbed.utils.text import printable, redact

log = logging.getLogger(__name__)


def run_alone(composed: DictConfig) -> Outcome:
    """Hydra's task function. It raises unless the job finished, as Hydra's callbacks expect."""
    if (outcome := run_job(composed)).status != "finished":
        raise JobFailed(outcome)
    return outcome


def run_job(
    composed: DictConfig,
    execute: Callable[[Plan, Conclude], Outcome] = execute,
    report: Callable[[Outcome], None] = Outcome.report,
) -> Outcome:
    """A sweep brings its own ways to execute, and to report an error."""
    hydra: DictConfig = HydraConfig.get()  # type: ignore[assignment]
    hydra_folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    logs.set_up(hydra.verbose, cluster.rank() == 0)
    if hydra.job.chdir:  # Hydra's folder may not be the run's, and is then removed
        os.chdir(hydra.runtime.cwd)
    with ExitStack() as stack:
        stack.callback(remove_if_empty, hydra_folder)
        plan = _plan_for_all_ranks(composed, hydra, stack, report)
        if not isinstance(plan, Plan):
            return plan
        if plan.folder != hydra_folder.resolve():
            remove_if_empty(hydra_folder)  # now, in case this process is killed
        if plan.chdir:
            stack.callback(_enter_if_there, plan.folder)  # for Hydra's callbacks

        if plan.is_done:
            log.info("%s has finished already.", printable(plan.folder))
            outcome = Outcome("finished", plan.run.result)
            log_summary(plan, outcome)
        else:
            conclude = partial(_conclude, plan, in_sweep, report)
            outcome = execute(plan, conclude)
            conclude(outcome)
        return outcome


def make_plan(composed: DictConfig, hydra: DictConfig, folder: Path) -> Plan:
    kind = EvaluationPlan if is_evaluation(composed) else TrainingPlan
    plan = kind.make(composed, hydra, folder)
    plan.keep_hydra_settings(composed, hydra)
    logs.hide(masks_of(plan.config))
    return plan


def _plan_for_all_ranks(
    composed: DictConfig, hydra: DictConfig, stack: ExitStack, report: Callable[[Outcome], None]
) -> Plan | Outcome:
    """The main rank plans, and holds the folder until the stack closes. An outcome is a failure."""
    folder = Path(hydra.runtime.output_dir)
    plan: Plan | Outcome | None = None
    try:
        if cluster.world_size() > 1:
            limits = time_limits(composed.get("trainer") or {})
            with enforcing(StopDeadline(limits.stop_seconds, folder), report):
                cluster.join(folder.parent, limits.timeout_seconds)
    except SystemFault as error:  # every rank reports, since each has its own network interface
        report(outcome := outcome_of(error))
        return outcome
    if cluster.rank() == 0:
        try:
            plan = make_plan(composed, hydra, cluster.first_folder(folder))
            stack.enter_context(claimed(plan))
        except Exception as error:
            plan = outcome_of(error)
            report(plan)
    return cluster.from_main(plan)


def _enter_if_there(folder: Path) -> None:
    with suppress(OSError):
        os.chdir(folder)


def _conclude(
    plan: Plan, in_sweep: bool, report: Callable[[Outcome], None], outcome: Outcome
) -> None:
    if not _reports_for_all_ranks(plan, outcome):
        return
    outcome.error = redact(outcome.error, masks_of(plan.config))
    with ExitStack() as stack:
        if _should_record(plan, outcome, in_sweep):
            stack.enter_context(logs.also_to(plan.folder / "train.log"))
            _write_result(plan, outcome)
        report(outcome)
        if not (in_sweep and outcome.status == "interrupted"):  # a sweep says how it continues
            log_summary(plan, outcome)


def _reports_for_all_ranks(plan: Plan, outcome: Outcome) -> bool:
    """The first rank to fail reports; the others only lost their connection to it."""
    if cluster.world_size() > 1 and outcome.status == "failed" and plan.folder.exists():
        return is_first(plan.folder / f".failed-{plan.start_id}.partial")
    return cluster.rank() == 0


def _should_record(plan: Plan, outcome: Outcome, in_sweep: bool) -> bool:
    if has_started(plan):
        return True
    if plan.run.checkpoints or not outcome.has_folder:
        return False  # an earlier start's result stays, and a deleted folder stays deleted
    return in_sweep or not outcome.is_mistake  # a lone run's typo leaves no folder


def _write_result(plan: Plan, outcome: Outcome) -> None:
    is_started = has_started(plan)
    entries: dict[str, Any] = plan.run.result if is_started else {}
    entries.update(outcome.result, status=outcome.status)
    if outcome.error:
        entries.update(outcome.error_entries())
    try:
        if not is_started:
            plan.write_config()
        plan.write_result(**entries)
    except UsageError as error:
        outcome.status, outcome.error = "failed", outcome.error or str(error)
        outcome.is_system_fault = True
