"""Builds an updater for each of the task's losses, and combines them into one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from torchbed.engine.closure import ClosureUpdater
from torchbed.engine.contracts import Context
from torchbed.engine.hooks import Hooks
from torchbed.engine.optim.optimizers import needs_closure
from torchbed.engine.optim.schedule import Schedule
from torchbed.engine.parallel import Strategy
from torchbed.engine.profiler import Profiler
from torchbed.engine.step_output import StepResult
from torchbed.engine.update import Updater, UpdaterLike, Window
from torchbed.utils.errors import UsageError


def objectives_of(schedules: list[Schedule]) -> list[str | None]:
    """The names of the task's losses, in the order of their turns."""
    return list(dict.fromkeys(schedule.objective for schedule in schedules))


def make_updater(
    schedules: list[Schedule],
    strategy: Strategy,
    scaler: torch.amp.GradScaler,
    hooks: Hooks,
    context: Context,
    profiler: Profiler,
) -> UpdaterLike:
    if not any(parameter.requires_grad for parameter in context.task.parameters()):
        raise UsageError("Every parameter is frozen: there is nothing to train.")
    updaters = []
    for objective in objectives_of(schedules):
        own = [schedule for schedule in schedules if schedule.objective == objective]
        optimizers = [schedule.optimizer for schedule in own]
        kind = ClosureUpdater if any(map(needs_closure, optimizers)) else Updater
        updater = kind(objective, optimizers, strategy, scaler, hooks, context, own[0].every)
        profiler.time_methods(updater, forward="forward", backward="backward", step="optimizer")
        updaters.append(updater)
    # DDP needs the freezing with one loss too, or it waits for parameters that no optimizer owns.
    takes_turns = len(updaters) > 1 or updaters[0].every > 1 or context.world_size > 1
    combined: UpdaterLike = TakingTurns(updaters) if takes_turns else updaters[0]
    return AdjustingLossScale(combined, scaler, context) if scaler.is_enabled() else combined


@dataclass
class TakingTurns:
    """Each objective trains on the window in turn, with all other parameters frozen."""

    updaters: list[Updater]

    def update(self, window: Window) -> list[StepResult]:
        results = []
        for updater in self.updaters:
            if updater.context.progress.step % updater.every == 0:
                with _others_frozen(updater):
                    results += updater.update(window)
        return results


@dataclass
class AdjustingLossScale:
    """In 16-mixed all objectives share one scale, which is adjusted once they have stepped."""

    updater: UpdaterLike
    scaler: torch.amp.GradScaler
    context: Context

    def update(self, window: Window) -> list[StepResult]:
        results = self.updater.update(window)
        if not self.context.skipped:
            self.scaler.update()
        return results


@contextmanager
def _others_frozen(updater: Updater) -> Iterator[None]:
    own = set(updater.optimized_parameters)
    others = [p for p in updater.task_parameters if p.requires_grad and p not in own]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
