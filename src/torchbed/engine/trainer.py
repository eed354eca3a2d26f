"""The trainer's public methods, and the wiring of a fit's parts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from torchbed.engine import checkpoints, rng, timing
from torchbed.engine.checkpoints import Checkpointer
from torchbed.engine.contracts import Callback, Context, Data, Logger, Progress, Spec, Task
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.feeds import TimeChunkCursor, make_cursor
from torchbed.engine.hooks import Hooks
from torchbed.engine.loop import Loop, Result
from torchbed.engine.metric_buffer import MetricBuffer
from torchbed.engine.metrics import scalars_of
from torchbed.engine.objectives import make_updater, objectives_of
from torchbed.engine.parallel import Strategy, make_strategy
from torchbed.engine.preflight import Preflight
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import Runtime
from torchbed.engine.schedule import make_schedules
from torchbed.engine.truncated_bptt import TruncatedBPTT
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.settings import Settings

T = TypeVar("T")
Location = str | Path | None


@dataclass(kw_only=True)
class Trainer(Settings):
    """Takes the options of `Settings`, in `utils/settings.py`, as keywords."""

    def fit(
        self,
        task: Task,
        data: Data,
        *,
        callbacks: Sequence[Callback] | Mapping[str, Callback] = (),
        loggers: Sequence[Logger] | Mapping[str, Logger] = (),
        folder: Location = None,
        seed: int | None = None,
        ckpt_path: Location = None,
        weights_path: Location = None,
        test: bool = True,
        config: dict[str, Any] | None = None,
    ) -> Result:
        """Trains, then validates and tests the best checkpoint. The task keeps its last weights.

        Without a `folder` nothing is saved. `config` is stored in the checkpoints.
        A stop signal saves and raises `Interrupted`.
        """
        runtime = Runtime(self)
        folder = Path(folder).resolve() if folder else None
        parent = checkpoints.find_parent(ckpt_path, folder)
        saved = checkpoints.read(parent) if parent else None
        seed = _choose_seed(seed, saved, runtime)
        with signals.listening():
            _set_up(task, data, runtime, seed, saved["spec"] if saved else None)
            strategy = make_strategy(task, runtime)
            if weights_path and not saved:
                checkpoints.load_matching_weights(task, weights_path)
            context = Context(
                task=task,
                optimizers=[],
                progress=Progress(),
                config=config or {},
                folder=folder,
                parent=parent,
                is_main=runtime.is_main,
                world_size=runtime.world_size,
                max_epochs=self.max_epochs,
            )
            loop = _make_loop(context, data, strategy, seed, _named(callbacks), _named(loggers))
            return loop.fit(saved, test)

    def validate(self, task: Task, data: Data, ckpt_path: Location = None) -> dict[str, float]:
        """Scores a checkpoint (a run folder's best), or without one the task as it is."""
        return scalars_of(self._evaluator(task, data, ckpt_path, "val").run("val", {}))

    def test(self, task: Task, data: Data, ckpt_path: Location = None) -> dict[str, float]:
        return scalars_of(self._evaluator(task, data, ckpt_path, "test").run("test", {}))

    def predict(self, task: Task, data: Data, ckpt_path: Location = None) -> list[Any]:
        """What `predict_step` returns for each batch of the test split, in order."""
        return self._evaluator(task, data, ckpt_path, "test").predict()

    def _evaluator(self, task: Task, data: Data, ckpt_path: Location, stage: str) -> Evaluator:
        strategy, seed = _set_up_evaluation(task, data, Runtime(self), ckpt_path)
        evaluator = Evaluator(data, strategy, seed)
        if not evaluator.feeds(stage):
            raise UsageError(
                f"There is nothing to evaluate: the data has no {stage} split, "
                f"or trainer.limit_{stage}_batches is 0."
            )
        return evaluator


def _make_loop(
    context: Context,
    data: Data,
    strategy: Strategy,
    seed: int,
    callbacks: dict[str, Callback],
    loggers: dict[str, Logger],
) -> Loop:
    task, runtime, settings = strategy.task, strategy.runtime, strategy.runtime.settings
    cursor = make_cursor(task, data, runtime, seed)
    length = timing.run_length(settings, cursor.steps_per_epoch)
    schedules = make_schedules(task, length)
    context.total_steps = length.steps
    context.optimizers = [schedule.optimizer for schedule in schedules]
    context.schedulers = [schedule.scheduler for schedule in schedules if schedule.scheduler]

    hooks = Hooks(callbacks, schedules, context)
    profiler = Profiler(runtime)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=settings.precision == "16-mixed")
    updater = make_updater(schedules, strategy, scaler, hooks, context, profiler)
    if isinstance(cursor, TimeChunkCursor):
        updater = TruncatedBPTT(updater, cursor, task)
    evaluator = Evaluator(data, strategy, seed)
    metrics = MetricBuffer(context, runtime, loggers)

    # A checkpoint keeps each part's state under its name, beside the task and the progress.
    parts: dict[str, Any] = {"means": metrics.epoch_means, "monitors": hooks}
    if scaler.is_enabled():
        parts["scaler"] = scaler
    parts |= {f"optimizer/{index}": schedule for index, schedule in enumerate(schedules)}
    parts |= {f"callback/{name}": callback for name, callback in callbacks.items()}
    parts |= {f"logger/{name}": logger for name, logger in metrics.loggers.items()}
    checkpointer = Checkpointer(context, runtime, hooks, seed, parts, {"cursor": cursor})

    profiler.time_iteration(cursor, windows="data")
    profiler.time_methods(evaluator, run="validation")
    profiler.time_methods(checkpointer, write="saving")
    return Loop(
        context=context,
        runtime=runtime,
        cursor=cursor,
        updater=updater,
        schedules=schedules,
        evaluator=evaluator,
        hooks=hooks,
        metrics=metrics,
        checkpointer=checkpointer,
        preflight=Preflight(task, objectives_of(schedules), runtime, cursor, evaluator, hooks),
        profiler=profiler,
        seed=seed,
    )


def restore(task: Task, data: Data, runtime: Runtime, ckpt_path: Location) -> int:
    """Sets up the task with a checkpoint's weights for evaluation, and returns the run's seed."""
    return _set_up_evaluation(task, data, runtime, ckpt_path)[1]


def set_up_task(task: Task, spec: Spec, seed: int) -> None:
    if not task.is_set_up:
        task.spec = spec
        with rng.isolated(rng.derive(seed, "task")):
            task.setup()
        task.is_set_up = True


def _set_up(task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None) -> None:
    if type(data).prepare is not Data.prepare:
        with runtime.first_on_machine(type(data).__qualname__):
            if runtime.local_rank == 0:
                data.prepare()
    with rng.isolated(rng.derive(seed, "data")):
        spec = data.setup(trained_on) or {}
    set_up_task(task, trained_on or spec, seed)


def _set_up_evaluation(
    task: Task, data: Data, runtime: Runtime, ckpt_path: Location
) -> tuple[Strategy, int]:
    saved = checkpoints.read_trained(ckpt_path) if ckpt_path else None
    seed, spec = (saved["seed"], saved["spec"]) if saved else (0, task.spec or None)
    _set_up(task, data, runtime, seed, spec)
    strategy = make_strategy(task, runtime)
    if saved:
        checkpoints.load_weights(task, saved["state_dict"])
    return strategy, seed


def _choose_seed(asked: int | None, saved: checkpoints.Checkpoint | None, runtime: Runtime) -> int:
    if saved and asked not in (None, saved["seed"]):
        raise UsageError(f"seed={asked}, but the run has the seed {saved['seed']}. Omit it.")
    seed = saved["seed"] if saved else asked
    return runtime.from_main(int(torch.randint(2**31, ())) if seed is None else seed)


def _named(parts: Sequence[T] | Mapping[str, T]) -> dict[str, T]:
    """Names a list's entries by class, like EMA and EMA_1, for their states in a checkpoint."""
    if isinstance(parts, Mapping):
        return dict(parts)
    named, seen = {}, Counter[str]()
    for part in parts:
        kind = type(part).__name__
        named[f"{kind}_{seen[kind]}" if seen[kind] else kind] = part
        seen[kind] += 1
    return named
