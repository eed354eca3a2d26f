"""The trainer's public methods, and the wiring of a fit's parts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchbed.engine import checkpoints, timing
from torchbed.engine.checkpoints import Checkpoint, load_matching_weights
from torchbed.engine.checkpoints.background import BackgroundWriter
from torchbed.engine.checkpoints.checkpointer import Checkpointer
from torchbed.engine.contracts import Context, Data, Logger, Task
from torchbed.engine.evaluate import Evaluator, Prediction
from torchbed.engine.feeds import Cursor, TimeChunkCursor
from torchbed.engine.folder_watch import FolderWatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.lightning_habits import explaining_members
from torchbed.engine.loggable import scalars_of
from torchbed.engine.loop import Loop, Result
from torchbed.engine.metric_buffer import MetricBuffer
from torchbed.engine.monitors import Monitors
from torchbed.engine.objectives import make_updater, objectives_of
from torchbed.engine.optim.optimizers import optimizations_of, parameters_of
from torchbed.engine.optim.schedule import Schedule
from torchbed.engine.parallel import Strategy
from torchbed.engine.preflight import Preflight
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import Runtime
from torchbed.engine.schedule_free import EvaluationPoint, is_schedule_free
from torchbed.engine.set_up import (
    Callbacks,
    Location,
    make_context,
    named,
    placed,
    restore_callbacks,
    set_up_evaluation,
    set_up_training,
)
from torchbed.engine.trial import Trial, build_lazy_modules
from torchbed.engine.truncated_bptt import TruncatedBPTT
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.settings import Settings

# Among the callbacks' names.
EVALUATION_POINT = "(evaluation point)"
BACKGROUND_WRITER = "(background writer)"


@dataclass(kw_only=True)
class Trainer(Settings):
    """Takes the options of `Settings`, in `utils/settings.py`, as keywords."""

    def fit(
        self,
        task: Task,
        data: Data,
        *,
        callbacks: Callbacks = (),
        loggers: Sequence[Logger] | Mapping[str, Logger] = (),
        folder: Location = None,
        seed: int | None = None,
        ckpt_path: Location = None,
        weights_path: Location = None,
        test: bool = True,
        config: dict[str, Any] | None = None,
        weights_prefix: str | None = None,
    ) -> Result:
        """Trains, then validates and tests the best checkpoint. The task keeps its last weights.

        Without a `folder` nothing is saved. `config` is stored in the checkpoints.
        A stop signal saves and raises `Interrupted`.
        """
        runtime = Runtime(self)
        folder = Path(folder).resolve() if folder else None
        parent = checkpoints.find_parent(ckpt_path, folder)
        saved = checkpoints.read(parent, lazily=True) if parent else None
        seed = _choose_seed(seed, saved, runtime)
        with signals.listening(), explaining_members():
            cursor = set_up_training(task, data, runtime, seed, saved["spec"] if saved else None)
            with placed(task, runtime, seed) as strategy:
                build_lazy_modules(strategy, cursor, seed)
                storage, loaded = strategy.storage, []
                if parent:
                    saved = storage.read(parent)
                    loaded = list(saved["state_dict"])
                elif weights_path:
                    loaded = load_matching_weights(
                        task, weights_path, weights_prefix, storage.fetch
                    )
                strategy.meta.check_set(loaded)
                context = make_context(strategy, data, callbacks, config)
                context.folder, context.parent = folder, parent
                loop = _make_loop(context, cursor, strategy, seed, named(loggers))
                result = loop.fit(saved, test)
                if point := loop.hooks.callbacks.get(EVALUATION_POINT):
                    checkpoints.overlay_weights(task, point.evaluation_weights())
                return result

    def validate(
        self,
        task: Task,
        data: Data,
        ckpt_path: Location = None,
        callbacks: Callbacks = (),
        folder: Location = None,
    ) -> dict[str, float]:
        """Scores a checkpoint (a run folder's best), or without one the task as it is.

        Of the `callbacks`, `on_setup` and `on_evaluate` are called. They may write to `folder`.
        """
        with self._evaluator(task, data, ckpt_path, "val", callbacks, folder) as evaluator:
            return scalars_of(evaluator.run("val", {}))

    def test(
        self,
        task: Task,
        data: Data,
        ckpt_path: Location = None,
        callbacks: Callbacks = (),
        folder: Location = None,
    ) -> dict[str, float]:
        with self._evaluator(task, data, ckpt_path, "test", callbacks, folder) as evaluator:
            return scalars_of(evaluator.run("test", {}))

    def predict(self, task: Task, data: Data, ckpt_path: Location = None) -> list[Prediction]:
        """For each batch of the test split, in order: what `predict_step` returns, and its size."""
        with self._evaluator(task, data, ckpt_path, "test", (), None) as evaluator:
            return evaluator.predict()

    @contextmanager
    def _evaluator(
        self,
        task: Task,
        data: Data,
        ckpt_path: Location,
        stage: str,
        callbacks: Callbacks,
        folder: Location,
    ) -> Iterator[Evaluator]:
        runtime = Runtime(self)
        saved, seed = set_up_evaluation(task, data, runtime, ckpt_path)
        with placed(task, runtime, seed) as strategy, explaining_members():
            context = make_context(strategy, data, callbacks, saved and saved["config"])
            context.folder = Path(folder).resolve() if folder else None
            strategy.meta.check_set(saved["state_dict"] if saved else ())
            if saved:
                checkpoints.load_trained(task, saved, strategy.storage.fetch)
                restore_callbacks(context, saved, strategy.storage)
            del saved  # it keeps the file's weights in memory
            hooks = Hooks(context.callbacks, context, runtime, seed, strategy.running_hook)
            hooks.observe("on_setup")
            evaluator = Evaluator(data, strategy, hooks)
            if not evaluator.feeds(stage):
                raise UsageError(
                    f"There is nothing to evaluate: the data has no {stage} split, "
                    f"or trainer.limit_{stage}_batches is 0."
                )
            yield evaluator


def _make_loop(
    context: Context, cursor: Cursor, strategy: Strategy, seed: int, loggers: dict[str, Logger]
) -> Loop:
    task, runtime, settings = strategy.task, strategy.runtime, strategy.runtime.settings
    length = timing.run_length(settings, cursor.steps_per_epoch)
    schedules = [Schedule(each, length, context.progress) for each in optimizations_of(task)]
    context.total_steps = length.steps
    context.optimizers = [schedule.optimizer for schedule in schedules]
    strategy.check_optimizers(context.optimizers)
    context.schedulers = [each.scheduler.inner for each in schedules if each.scheduler]
    task.keep_eval_parts(optimized=set(parameters_of(context.optimizers)))
    task.train()

    trial = Trial(task, strategy, objectives_of(schedules))
    callbacks = context.callbacks
    if schedule_free := list(filter(is_schedule_free, context.optimizers)):
        callbacks = {EVALUATION_POINT: EvaluationPoint(schedule_free, cursor, trial), **callbacks}
    if background := BackgroundWriter(runtime) if settings.save_in_background else None:
        callbacks = {BACKGROUND_WRITER: background, **callbacks}
    hooks = Hooks(callbacks, context, runtime, seed, strategy.running_hook)
    monitors = Monitors(callbacks, schedules)
    profiler = Profiler(runtime)
    scaler = strategy.make_scaler()
    updater = make_updater(schedules, strategy, scaler, hooks, context, profiler)
    if isinstance(cursor, TimeChunkCursor):
        updater = TruncatedBPTT(updater, cursor, task)
    evaluator = Evaluator(context.data, strategy, hooks, cursor.feed)
    folder_watch = FolderWatch(context)
    metrics = MetricBuffer(context, runtime, loggers, folder_watch)

    # A checkpoint keeps each part's state under its name, beside the task and the progress.
    parts: dict[str, Any] = {"means": metrics.epoch_means, "monitors": monitors}
    if scaler.is_enabled():
        parts["scaler"] = scaler
    parts |= {f"optimizer/{index}": schedule for index, schedule in enumerate(schedules)}
    parts |= {f"callback/{name}": callback for name, callback in context.callbacks.items()}
    parts |= {f"logger/{name}": logger for name, logger in metrics.loggers.items()}
    checkpointer = Checkpointer(
        context, strategy.storage, hooks, seed, parts, {"cursor": cursor}, folder_watch, background
    )

    profiler.time_iteration(cursor, windows="data")
    profiler.time_methods(evaluator, run="validation")
    profiler.time_methods(checkpointer, write="saving")
    return Loop(
        context=context,
        strategy=strategy,
        cursor=cursor,
        updater=updater,
        schedules=schedules,
        evaluator=evaluator,
        hooks=hooks,
        metrics=metrics,
        checkpointer=checkpointer,
        preflight=Preflight(trial, cursor, schedules, evaluator, hooks, monitors),
        profiler=profiler,
        seed=seed,
    )


def restore(task: Task, data: Data, runtime: Runtime, ckpt_path: Location) -> int:
    """Sets up the task with a checkpoint's weights for evaluation, and returns the run's seed."""
    saved, seed = set_up_evaluation(task, data, runtime, ckpt_path)
    with placed(task, runtime, seed) as strategy:
        strategy.meta.check_set(saved["state_dict"] if saved else ())
        if saved:
            checkpoints.load_trained(task, saved, strategy.storage.fetch)
    return seed


def _choose_seed(asked: int | None, saved: Checkpoint | None, runtime: Runtime) -> int:
    if saved and asked not in (None, saved["seed"]):
        raise UsageError(f"seed={asked}, but the run has the seed {saved['seed']}. Omit it.")
    seed = saved["seed"] if saved else asked
    return runtime.from_main(int(torch.randint(2**31, ())) if seed is None else seed)
