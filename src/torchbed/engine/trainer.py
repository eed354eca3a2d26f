"""The trainer's public methods. Each sets up the data and the task, and then fits or evaluates."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from torchbed import extras
from torchbed.engine import checkpoints, rng
from torchbed.engine.callback import Callback, Context, Logger
from torchbed.engine.checkpointer import restore_callbacks
from torchbed.engine.checkpoints import Checkpoint
from torchbed.engine.cursor import make_cursor
from torchbed.engine.data import Data, Spec, overrides
from torchbed.engine.ddp import DDP
from torchbed.engine.evaluate import Evaluator, Prediction
from torchbed.engine.fit import Fit, Result
from torchbed.engine.hooks import Hooks
from torchbed.engine.lightning_habits import explaining_lightning_errors, refuse_lightning_habits
from torchbed.engine.loggable import scalars_of
from torchbed.engine.runtime import Runtime
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Task
from torchbed.engine.weights import load_matching_weights, load_trained
from torchbed.utils import signals
from torchbed.utils.errors import UsageError, reset_say_once
from torchbed.utils.settings import Settings

T = TypeVar("T")
Location = str | Path | None
Callbacks = Sequence[Callback] | Mapping[str, Callback]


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
        resume_from = checkpoints.find_parent(ckpt_path, folder)
        # This gives the seed and the spec. The strategy reads the tensors, once it exists.
        saved = checkpoints.read(resume_from, lazily=True) if resume_from else None
        if saved and "ranks" not in saved:
            raise UsageError(f"{ckpt_path} has no training state. Start from it with weights_path.")
        seed = _choose_seed(seed, saved, runtime)
        spec = saved["spec"] if saved else None
        data.split_record = saved["split"] if saved else _split_of_weights(task, weights_path)
        with signals.listening(), _setting_up(task, data, runtime, seed, spec) as strategy:
            task.split_record = data.split_record
            cursor = make_cursor(strategy, data, saved)
            strategy.build_lazy_modules(cursor.first_batch)
            loaded: list[str] = []  # the names of the weights that come from a file
            if resume_from:
                saved = strategy.storage.read(resume_from)
                loaded = list(saved["state_dict"])
            elif weights_path:
                fetch = strategy.storage.fetch
                loaded = load_matching_weights(task, weights_path, weights_prefix, fetch)
            extras.notify("after_loading", task, loaded)
            context = _make_context(strategy, data, callbacks, folder, config, resume_from)
            return Fit(strategy, cursor, context, _by_name(loggers)).run(saved, test)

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
        with self.restoring(task, data, ckpt_path, callbacks, folder) as evaluator:
            return scalars_of(evaluator.require_split("val", or_callbacks=True).run("val"))

    def test(
        self,
        task: Task,
        data: Data,
        ckpt_path: Location = None,
        callbacks: Callbacks = (),
        folder: Location = None,
    ) -> dict[str, float]:
        """Like `validate`, on the test split."""
        with self.restoring(task, data, ckpt_path, callbacks, folder) as evaluator:
            return scalars_of(evaluator.require_split("test", or_callbacks=True).run("test"))

    def predict(self, task: Task, data: Data, ckpt_path: Location = None) -> list[Prediction]:
        """For each batch of the test split, in order: what `predict_step` returns, and its size."""
        with self.restoring(task, data, ckpt_path) as evaluator:
            evaluator.spreads_limits = False  # The predictions are those of the first samples.
            return evaluator.require_split("test").predict()

    @contextmanager
    def restoring(
        self,
        task: Task,
        data: Data,
        ckpt_path: Location,
        callbacks: Callbacks = (),
        folder: Location = None,
    ) -> Iterator[Evaluator]:
        """Sets up the task with a checkpoint's weights, and yields an evaluator for it."""
        runtime = Runtime(self)
        saved = checkpoints.read_trained(ckpt_path, lazily=True) if ckpt_path else None
        seed, spec = (saved["seed"], saved["spec"]) if saved else (0, task.spec or None)
        data.split_record = saved["split"] if saved else task.split_record
        with _setting_up(task, data, runtime, seed, spec) as strategy:
            context = _make_context(strategy, data, callbacks, folder, saved and saved["config"])
            extras.notify("after_loading", task, list(saved["state_dict"]) if saved else [])
            if saved:
                load_trained(task, saved, strategy.storage.fetch)
                restore_callbacks(context, saved, strategy.storage)
            del saved  # It would keep the file's weights in memory.
            hooks = Hooks(context, strategy)
            hooks.call_isolated("on_setup")
            yield Evaluator(strategy, hooks)


@contextmanager
def _setting_up(
    task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None
) -> Iterator[Strategy]:
    """Sets up the data and then the task, and yields the strategy that has placed the task."""
    reset_say_once()
    refuse_lightning_habits(task, data)
    with explaining_lightning_errors():
        if overrides(data, "prepare"):
            with runtime.first_on_machine(type(data).__qualname__):
                if runtime.local_rank == 0:
                    data.prepare()
        if not trained_on:
            data.task_needs = task.data_needs()
        with rng.isolated(rng.derive(seed, "data")):
            (watch := rng.DrawWatch()).start()
            spec = data.setup(trained_on) or {}
            data.follows_seed |= watch.has_moved()
        set_up_task(task, trained_on or spec, seed)
        default = DDP if runtime.world_size > 1 else Strategy
        strategy = extras.make_strategy(runtime.settings.strategy, task, runtime, seed)
        strategy = strategy or default(task, runtime, seed)
        with strategy.cleanup:
            strategy.setup()
            yield strategy


def _split_of_weights(task: Task, weights_path: Location) -> dict[str, Any]:
    """For a new run. Its first weights may have been trained on some of its data."""
    record = task.split_record
    if weights_path:
        with suppress(UsageError):  # Loading the weights reports that, or reads another format.
            record = checkpoints.read(weights_path, lazily=True)["split"]
    return {"of_weights": record.get("of_weights", record)} if record else {}


def set_up_task(task: Task, spec: Spec, seed: int) -> None:
    # `setup` may call `train()` and may add submodules, so they are noted before and after it.
    task.keep_eval_parts()
    if not task.is_set_up:
        task.spec = spec
        with rng.isolated(rng.derive(seed, "task")):
            task.setup()
        task.is_set_up = True
        task.keep_eval_parts()


def _make_context(
    strategy: Strategy,
    data: Data,
    callbacks: Callbacks,
    folder: Location,
    config: dict[str, Any] | None,
    parent: Path | None = None,
) -> Context:
    return Context(
        task=strategy.task,
        data=data,
        callbacks=_by_name(callbacks),
        config=config or {},
        folder=Path(folder).resolve() if folder else None,
        parent=parent,
        is_main=strategy.runtime.is_main,
        world_size=strategy.runtime.world_size,
        max_epochs=strategy.settings.max_epochs,
        total_norm=strategy.total_norm,
    )


def _by_name(parts: Sequence[T] | Mapping[str, T]) -> dict[str, T]:
    """Names a list's entries by class, like EMA and EMA_1, for their states in a checkpoint."""
    if isinstance(parts, Mapping):
        return dict(parts)
    by_name, seen = {}, Counter[str]()
    for part in parts:
        kind = type(part).__name__
        by_name[f"{kind}_{seen[kind]}" if seen[kind] else kind] = part
        seen[kind] += 1
    return by_name


def _choose_seed(asked: int | None, saved: Checkpoint | None, runtime: Runtime) -> int:
    if saved and asked not in (None, saved["seed"]):
        raise UsageError(f"seed={asked}, but the run has the seed {saved['seed']}. Omit it.")
    seed = saved["seed"] if saved else asked
    return runtime.broadcast_object(int(torch.randint(2**31, ())) if seed is None else seed)
