"""One job, from Hydra's call to its `result.json`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from torchbed.app import logs
from torchbed.app.config.values import is_evaluation
from torchbed.app.launch import cluster
from torchbed.app.launch.outcome import Outcome, outcome_of
from torchbed.app.run.evaluation_plan import EvaluationPlan
from torchbed.app.run.execute import execute
from torchbed.app.run.folder import claimed, has_started, remove_if_empty
from torchbed.app.run.plan import Plan
from torchbed.app.run.summary import log_summary
from torchbed.app.run.training_plan import TrainingPlan
from torchbed.utils.errors import UsageError
from torchbed.utils.files import is_first
from torchbed.utils.text import printable

log = logging.getLogger(__name__)


def run_job(
    composed: DictConfig,
    execute: Callable[[Plan], Outcome] = execute,
    report: Callable[[Outcome], None] = Outcome.report,
) -> Outcome:
    """Hydra's task function. A sweep brings its own ways to execute, and to report an error."""
    hydra: DictConfig = HydraConfig.get()  # type: ignore[assignment]
    hydra_folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    logs.set_up(hydra.verbose, cluster.rank() == 0)
    with ExitStack() as stack:
        stack.callback(remove_if_empty, hydra_folder)
        cluster.join(hydra_folder.parent)
        plan: Plan | Outcome | None = None
        if cluster.rank() == 0:  # it plans for all ranks
            try:
                plan = make_plan(composed, hydra, cluster.first_folder(hydra_folder))
                stack.enter_context(claimed(plan))
            except Exception as error:
                plan = outcome_of(error)
                report(plan)
        plan = cluster.from_main(plan)
        if not isinstance(plan, Plan):
            return plan
        if plan.folder != hydra_folder.resolve():
            remove_if_empty(hydra_folder)  # now, in case this process is killed

        if plan.is_done:
            log.info("%s has finished already.", printable(plan.folder))
            outcome = Outcome("finished", plan.run.result)
        else:
            outcome = execute(plan)
            if not _reports_for_all_ranks(plan, outcome):
                return outcome
            if _should_record(plan, outcome, in_sweep):
                stack.enter_context(logs.also_to(plan.folder / "train.log"))
                _write_result(plan, outcome)
            report(outcome)
        if not (in_sweep and outcome.status == "interrupted"):  # a sweep says how it continues
            log_summary(plan, outcome)
        return outcome


def make_plan(composed: DictConfig, hydra: DictConfig, folder: Path) -> Plan:
    kind = EvaluationPlan if is_evaluation(composed) else TrainingPlan
    plan = kind.make(composed, hydra, folder)
    plan.keep_hydra_settings(composed, hydra)
    return plan


def _reports_for_all_ranks(plan: Plan, outcome: Outcome) -> bool:
    """The first rank to fail reports; the others only lost their connection to it."""
    if cluster.world_size() > 1 and outcome.status == "failed":
        return is_first(plan.folder / f".failed-{plan.start_id}.partial")
    return cluster.rank() == 0


def _should_record(plan: Plan, outcome: Outcome, in_sweep: bool) -> bool:
    if has_started(plan):
        return True
    if plan.run.checkpoints:
        return False  # an earlier start's result stays
    return in_sweep or not outcome.is_mistake  # a lone run's typo leaves no folder


def _write_result(plan: Plan, outcome: Outcome) -> None:
    is_started = has_started(plan)
    entries: dict[str, Any] = plan.run.result if is_started else {}
    entries.update(outcome.result, status=outcome.status)
    if outcome.error:
        entries.update(error=outcome.error, is_mistake=outcome.is_mistake)
    try:
        if not is_started:
            plan.write_config()
        plan.write_result(**entries)
    except UsageError as error:
        outcome.status, outcome.error = "failed", outcome.error or str(error)
