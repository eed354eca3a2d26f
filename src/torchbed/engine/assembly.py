"""Builds the fit loop from a task, its data and the plug-ins."""

import logging
import math
from collections.abc import Mapping, Sequence

from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from torchbed.engine.batches import Plan
from torchbed.engine.contracts import Callback, Context, Data, Logger, Optimization, Task
from torchbed.engine.cursor import Cursor
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.hooks import Hooks
from torchbed.engine.journal import Journal
from torchbed.engine.loop import Loop
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import Runtime
from torchbed.engine.schedule import Length, Schedule
from torchbed.engine.state import State
from torchbed.engine.update import Updater
from torchbed.utils.errors import UsageError
from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


def build_loop(
    context: Context,
    data: Data,
    runtime: Runtime,
    seed: int,
    callbacks: Mapping[str, Callback],
    loggers: Mapping[str, Logger],
) -> Loop:
    task, settings = context.task, runtime.settings
    normalises = any(isinstance(module, _BatchNorm) for module in task.modules())
    limit = settings.overfit_batches or settings.limit_train_batches or 1
    cursor = Cursor(data, runtime, Plan("train", seed, limit, True, data.shuffle, 1 + normalises))
    if isinstance(settings.val_check_interval, float) and not cursor.steps_per_epoch:
        raise UsageError("data.train has no length: give trainer.val_check_interval in steps.")
    length = _length(settings, cursor.steps_per_epoch)
    context.total_steps = length.steps
    if (context.total_steps or 0) < (settings.max_steps or 0):
        log.warning(
            "trainer.max_epochs ends the run at step %d, before trainer.max_steps. "
            "Set it to null to go on.",
            context.total_steps,
        )
    schedules = [Schedule(plan, length) for plan in _optimizations(task)]
    context.optimizers = [schedule.optimizer for schedule in schedules]
    profiler = Profiler(runtime)
    updater = Updater(task, schedules, runtime, profiler)
    hooks = Hooks(callbacks, schedules, context)
    if hooks.listeners["on_gradients"]:
        updater.on_gradients = hooks.on_gradients
    journal = Journal(context, runtime, loggers)
    shared = {
        "means": journal.epoch,
        "monitors": hooks,
        **({"scaler": updater.scaler} if updater.scaled else {}),
        **{f"optimizer/{index}": schedule for index, schedule in enumerate(schedules)},
        **{f"callback/{name}": callback for name, callback in callbacks.items()},
        **{f"logger/{name}": logger for name, logger in journal.loggers.items()},
    }
    state = State(context, runtime, seed, shared, {"cursor": cursor})
    evaluator = Evaluator(task, data, runtime, seed)
    return Loop(
        context, runtime, cursor, updater, schedules, evaluator, hooks, journal, state, profiler
    )


def _length(settings: Settings, steps_per_epoch: int | None) -> Length:
    steps, epochs = settings.max_steps, settings.max_epochs
    if steps_per_epoch and epochs and not (steps and steps < epochs * steps_per_epoch):
        return Length(epochs * steps_per_epoch, epochs, steps_per_epoch, ends_by_epochs=True)
    epochs = math.ceil(steps / steps_per_epoch) if steps and steps_per_epoch else epochs
    return Length(steps, epochs, steps_per_epoch, ends_by_epochs=False)


def _optimizations(task: Task) -> list[Optimization]:
    returned = task.configure_optimizers()
    plans = returned if isinstance(returned, Sequence) else [returned]
    if not plans or not all(isinstance(plan, Optimization | Optimizer) for plan in plans):
        raise UsageError(
            "configure_optimizers must return an optimizer, an Optimization(optimizer, scheduler), "
            "or a list of these."
        )
    return [plan if isinstance(plan, Optimization) else Optimization(plan) for plan in plans]
