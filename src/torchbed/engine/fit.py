"""What comes before and after the loop: building it, resuming, and the final scores."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from torchbed.engine import checkpoint, rng
from torchbed.engine.batches import Plan
from torchbed.engine.contracts import Callback, Context, Data, Logger, Optimization, Task
from torchbed.engine.cursor import Cursor
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.hooks import Hooks
from torchbed.engine.journal import Journal, scalars_of
from torchbed.engine.loop import Loop
from torchbed.engine.metrics import Means, read_output
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import Runtime
from torchbed.engine.schedule import Schedule
from torchbed.engine.state import State
from torchbed.engine.update import Updater
from torchbed.utils.errors import Interrupted, UsageError
from torchbed.utils.runs import checkpoint_path, run_folder_of
from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class Result:
    metrics: dict[str, float]  # of the best checkpoint
    global_step: int
    epoch: int
    best_step: int
    seed: int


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
    context.total_steps, epochs = _length(settings, cursor.steps_per_epoch)
    if (context.total_steps or 0) < (settings.max_steps or 0):
        log.warning(
            "trainer.max_epochs ends the run at step %d, before trainer.max_steps. "
            "Set it to null to go on.",
            context.total_steps,
        )
    schedules = [Schedule(plan, context.total_steps, epochs) for plan in _optimizations(task)]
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


def run_loop(loop: Loop, resumed: checkpoint.Checkpoint | None, test: bool) -> Result:
    context, journal = loop.context, loop.journal
    source = context.parent and run_folder_of(context.parent)
    if resumed:
        loop.state.load(resumed)
        _check_limits(loop)
        loop.unsaved = source != context.folder or resumed["config"] != context.config
    context.steps_per_epoch = loop.cursor.steps_per_epoch
    context.task.train()
    _check_before_training(loop, test)
    try:
        loop.state.seed_ranks(resumed)
        journal.start(source)
        loop.hooks.call("on_fit_start")
        loop.state.seed_ranks(resumed)  # what a start draws must not shift the training
        if resumed:
            context.row.clear()
            loop.save()  # so that a branch, or a changed config, stands on its own
        elif loop.settings.validate_on_start:
            journal.record(loop.validate())
        journal.write_row()
        with loop.profiler.running(context.folder):
            loop.train()
        result = _conclude(loop, test)
    except BaseException as error:
        journal.finish("interrupted" if isinstance(error, Interrupted) else "failed", {})
        raise
    journal.finish("finished", result.metrics)
    return result


def _length(settings: Settings, steps_per_epoch: int | None) -> tuple[int | None, int | None]:
    """The run's updates and epochs, as far as they are known."""
    steps, epochs = settings.max_steps, settings.max_epochs
    if steps_per_epoch and epochs and not (steps and steps < epochs * steps_per_epoch):
        return epochs * steps_per_epoch, epochs
    return steps, math.ceil(steps / steps_per_epoch) if steps and steps_per_epoch else epochs


def _optimizations(task: Task) -> list[Optimization]:
    returned = task.configure_optimizers()
    plans = returned if isinstance(returned, Sequence) else [returned]
    if not plans or not all(isinstance(plan, Optimization | Optimizer) for plan in plans):
        raise UsageError(
            "configure_optimizers must return an optimizer, an Optimization(optimizer, scheduler), "
            "or a list of these."
        )
    return [plan if isinstance(plan, Optimization) else Optimization(plan) for plan in plans]


def _check_limits(loop: Loop) -> None:
    progress = loop.progress
    for name, done in (("max_epochs", progress.epoch + 1), ("max_steps", progress.step)):
        if (limit := getattr(loop.settings, name)) and limit < done:
            raise UsageError(
                f"trainer.{name}={limit}, but the checkpoint is at {done} already. "
                "Raise the limit, or continue from an earlier checkpoint."
            )


def _check_before_training(loop: Loop, test: bool) -> None:
    """A few validation batches show a broken step, and which metrics there will be."""
    if test:
        loop.evaluator.feeds("test")
    watched = {monitor.name for _, monitor in loop.hooks.monitors}
    batches = loop.settings.num_sanity_val_steps or int(bool(watched))
    names = [*scalars_of(loop.validate(batches))] if batches else []
    if watched - {"auto", None, *names}:
        names += _training_names(loop)
    loop.hooks.resolve_monitors(names)


def _training_names(loop: Loop) -> list[str]:
    """From a trial step that leaves the task as it was."""
    task, runtime = loop.context.task, loop.runtime
    buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
    with rng.isolated(0, runtime.device):
        if (batch := loop.cursor.feed.first_batch()) is None:
            return ["train/loss"]
        means = Means()
        for objective in loop.updater.objectives:
            with runtime.autocast():
                output = task.training_step(runtime.move(batch), **objective.options)
            means.add([replace(read_output(output, 1, objective.name).read(), weight=1)])
        values = {**means.result(), **task.reduce_epoch("train", means.result(), means.outputs)}
    for buffer, before in buffers:
        buffer.copy_(before)
    return [f"train/{name}" for name in scalars_of(values)]


def _conclude(loop: Loop, test: bool) -> Result:
    """Scores the final weights, then the best. A continued run forgets all of this."""
    context, progress, journal = loop.context, loop.progress, loop.journal
    if not progress.epoch_done and progress.step_in_epoch:
        journal.record(journal.epoch_values())
    if progress.validated_step != progress.step:
        context.metrics = _of_stage("train", context.metrics)
        journal.record(loop.validate())
    loop.hooks.call("on_fit_end")
    journal.write_row()
    metrics = _of_stage("train", context.metrics) | _of_stage("val", context.metrics)
    weights, best_step, logged_then = _best(loop)
    if best_step != progress.step:
        metrics = _of_stage("train", logged_then) | scalars_of(loop.evaluator.run("val", weights))
    if test:
        values = loop.evaluator.run("test", weights)
        metrics.update(scalars_of(values))
        journal.record(values)
        journal.write_row()
    return Result(metrics, progress.step, max(progress.epoch, 0), best_step, loop.state.seed)


def _of_stage(stage: str, metrics: dict[str, float]) -> dict[str, float]:
    return {n: x for n, x in metrics.items() if n.startswith(f"{stage}/") and n[-5:] != "_step"}


def _best(loop: Loop) -> tuple[dict[str, Any], int, dict[str, float]]:
    """The weights, step and metrics of the best checkpoint, which the main rank reads for all."""
    context, found = loop.context, None
    if loop.runtime.is_main and context.best_path:
        best = checkpoint.read(context.best_path)
        found = best["state_dict"], best["global_step"], best["state"]["progress"]["metrics"]
    elif loop.runtime.is_main and context.folder:  # from a start that still monitored something
        checkpoint_path(context.folder, "best").unlink(missing_ok=True)
    return loop.runtime.gather(found)[0] or (
        loop.hooks.evaluation_weights(),
        loop.progress.step,
        {},
    )
