"""Builds an updater for each of the task's losses, and lets several take turns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torchbed.engine.closure import ClosureUpdater, needs_closure
from torchbed.engine.parallel import Strategy
from torchbed.engine.profiler import Profiler
from torchbed.engine.schedule import Schedule
from torchbed.engine.step_output import StepResult
from torchbed.engine.update import Updater, Updates, Window
from torchbed.utils.errors import UsageError


def make_updater(
    schedules: list[Schedule],
    strategy: Strategy,
    scaler: torch.amp.GradScaler,
    on_gradients: Callable[[str | None], None] | None,
    profiler: Profiler,
) -> Updates:
    if not any(parameter.requires_grad for parameter in strategy.task.parameters()):
        raise UsageError("Every parameter is frozen: there is nothing to train.")
    updaters = []
    for objective in dict.fromkeys(schedule.objective for schedule in schedules):
        optimizers = [each.optimizer for each in schedules if each.objective == objective]
        kind = ClosureUpdater if any(map(needs_closure, optimizers)) else Updater
        updater = kind(objective, optimizers, strategy, scaler, on_gradients)
        profiler.time_methods(updater, forward="forward", backward="backward", step="optimizer")
        updaters.append(updater)
    # Also for one loss on several ranks, which would wait for gradients that nothing trains on.
    if len(updaters) > 1 or strategy.runtime.world_size > 1:
        return TakingTurns(updaters, scaler)
    return updaters[0]


class TakingTurns:
    """Each objective trains on the window in turn, with the others' parameters frozen."""

    def __init__(self, updaters: list[Updater], scaler: torch.amp.GradScaler) -> None:
        self.updaters, self.scaler = updaters, scaler

    def update(self, window: Window) -> list[StepResult]:
        results = []
        for updater in self.updaters:
            with _others_frozen(updater):
                results += updater.optimize(window)
        self.scaler.update()
        return results


@contextmanager
def _others_frozen(updater: Updater) -> Iterator[None]:
    own = set(updater.parameters)
    others = [p for p in updater.all_parameters if p.requires_grad and p not in own]
    for parameter in others:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
