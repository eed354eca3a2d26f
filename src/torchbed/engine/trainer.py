"""The trainer's public face: fit, validate, test and predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from torchbed.engine import checkpoint, rng
from torchbed.engine.assembly import build_loop
from torchbed.engine.contracts import Callback, Context, Data, Logger, Progress, Spec, Task
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.fit import Result, run_loop
from torchbed.engine.journal import scalars_of
from torchbed.engine.runtime import Runtime
from torchbed.utils import signals
from torchbed.utils.errors import UsageError
from torchbed.utils.runs import checkpoint_path, find_checkpoint, is_newest
from torchbed.utils.settings import Settings

T = TypeVar("T")
Location = str | Path | None


@dataclass(kw_only=True)
class Trainer(Settings):
    """Takes the options of `Settings` as keywords."""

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
        run = Path(folder).resolve() if folder else None
        parent = find_checkpoint(Path(ckpt_path), "last").resolve() if ckpt_path else None
        taken = run and checkpoint_path(run, "last").exists()
        if run and taken and not (parent and is_newest(parent, run)):
            raise UsageError(f"{run} holds a run. Continue it with ckpt_path, or choose another.")
        resumed = checkpoint.read(parent) if parent else None
        if resumed and seed not in (None, resumed["seed"]):
            raise UsageError(f"seed={seed}, but the run has the seed {resumed['seed']}. Omit it.")
        if resumed:
            seed = resumed["seed"]
        seed = runtime.gather(int(torch.randint(2**31, ())) if seed is None else seed)[0]
        with signals.listening():
            _set_up(task, data, runtime, seed, resumed and resumed["spec"])
            if weights_path and not resumed:
                checkpoint.adopt_weights(task, weights_path)
            context = Context(
                task=task,
                optimizers=[],
                progress=Progress(),
                config=config or {},
                folder=run,
                parent=parent,
                is_main=runtime.is_main,
                world_size=runtime.world_size,
                max_epochs=self.max_epochs,
            )
            loop = build_loop(context, data, runtime, seed, _named(callbacks), _named(loggers))
            return run_loop(loop, resumed, test)

    def validate(self, task: Task, data: Data, ckpt_path: Location = None) -> dict[str, float]:
        """Scores a checkpoint (a run folder's best), or without one the task as it is."""
        return scalars_of(self._evaluator(task, data, ckpt_path, "val").run("val", {}))

    def test(self, task: Task, data: Data, ckpt_path: Location = None) -> dict[str, float]:
        return scalars_of(self._evaluator(task, data, ckpt_path, "test").run("test", {}))

    def predict(self, task: Task, data: Data, ckpt_path: Location = None) -> list[Any]:
        """What `predict_step` returns for each batch of the test split, in order."""
        return self._evaluator(task, data, ckpt_path, "test").predict()

    def _evaluator(self, task: Task, data: Data, ckpt_path: Location, stage: str) -> Evaluator:
        runtime = Runtime(self)
        seed = restore(task, data, runtime, ckpt_path)
        evaluator = Evaluator(task, data, runtime, seed)
        if not evaluator.feeds(stage):
            raise UsageError(
                f"There is nothing to evaluate: the data has no {stage} split, "
                f"or trainer.limit_{stage}_batches is 0."
            )
        return evaluator


def restore(task: Task, data: Data, runtime: Runtime, ckpt_path: Location) -> int:
    """Sets up the task with a checkpoint's weights for evaluation, and returns the run's seed."""
    if not ckpt_path:
        _set_up(task, data, runtime, 0, task.spec or None)
        return 0
    saved = checkpoint.read(ckpt_path)
    if not saved["global_step"] and not saved["config"].get("weights_path"):
        raise UsageError(f"{ckpt_path} was saved before its first update. Continue the run first.")
    _set_up(task, data, runtime, saved["seed"], saved["spec"])
    checkpoint.load_weights(task, saved["state_dict"])
    return saved["seed"]


def _set_up(task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None) -> None:
    if type(data).prepare is not Data.prepare:
        with runtime.first_on_machine(type(data).__qualname__):
            if runtime.local_rank == 0:
                data.prepare()
    with rng.isolated(rng.derive(seed, "data")):
        spec = data.setup(trained_on) or {}
    if not task.is_set_up:
        task.spec = trained_on or spec
        with rng.isolated(rng.derive(seed, "task")):
            task.setup()
        task.is_set_up = True
    runtime.place(task)


def _named(parts: Sequence[T] | Mapping[str, T]) -> dict[str, T]:
    """Stable names, under which a checkpoint keeps the parts' states."""
    if isinstance(parts, Mapping):
        return dict(parts)
    kinds = [type(part).__name__ for part in parts]
    return {
        kind + (f"_{kinds[:index].count(kind)}" if kind in kinds[:index] else ""): part
        for index, (kind, part) in enumerate(zip(kinds, parts, strict=True))
    }
