"""Makes the data, the task and the callbacks' context ready, for a fit or for an evaluation."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from torchbed.engine import checkpoints, rng
from torchbed.engine.checkpoints import Checkpoint
from torchbed.engine.checkpoints.parts import ProgressState
from torchbed.engine.checkpoints.storage import Storage
from torchbed.engine.contracts import Callback, Context, Data, Progress, Spec, Task
from torchbed.engine.feeds import Cursor, make_cursor, open_reader, training_options
from torchbed.engine.lightning_habits import check_habits
from torchbed.engine.parallel import Strategy, make_strategy
from torchbed.engine.runtime import Runtime
from torchbed.engine.switches import torch_switches
from torchbed.utils.errors import forget_messages

T = TypeVar("T")
Location = str | Path | None
Callbacks = Sequence[Callback] | Mapping[str, Callback]


def set_up_training(
    task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None
) -> Cursor:
    # With this, what the data's `setup` reads of a stream is what training goes on with.
    data.train_reader = open_reader(data, runtime, training_options(data, runtime, seed))
    try:
        _set_up(task, data, runtime, seed, trained_on)
        return make_cursor(task, data, runtime, seed)
    finally:
        data.train_reader = None


def set_up_evaluation(
    task: Task, data: Data, runtime: Runtime, ckpt_path: Location
) -> tuple[Checkpoint | None, int]:
    saved = checkpoints.read_trained(ckpt_path, lazily=True) if ckpt_path else None
    seed, spec = (saved["seed"], saved["spec"]) if saved else (0, task.spec or None)
    _set_up(task, data, runtime, seed, spec)
    return saved, seed


def _set_up(task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None) -> None:
    forget_messages()
    check_habits(task, data)
    if type(data).prepare is not Data.prepare:
        with runtime.first_on_machine(type(data).__qualname__):
            if runtime.local_rank == 0:
                data.prepare()
    if not trained_on:
        data.task_needs = task.data_needs()
    with rng.isolated(rng.derive(seed, "data")):
        spec = data.setup(trained_on) or {}
    set_up_task(task, trained_on or spec, seed)


def set_up_task(task: Task, spec: Spec, seed: int) -> None:
    task.keep_eval_parts()  # also before `setup`, which may switch modes to try the network
    if not task.is_set_up:
        task.spec = spec
        with rng.isolated(rng.derive(seed, "task")):
            task.setup()
        task.is_set_up = True
        task.keep_eval_parts()


def make_context(
    strategy: Strategy, data: Data, callbacks: Callbacks, config: dict[str, Any] | None
) -> Context:
    runtime = strategy.runtime
    return Context(
        task=strategy.task,
        optimizers=[],
        progress=Progress(),
        config=config or {},
        folder=None,
        parent=None,
        is_main=runtime.is_main,
        world_size=runtime.world_size,
        max_epochs=runtime.settings.max_epochs,
        callbacks=named(callbacks),
        data=data,
        total_norm=strategy.total_norm,
    )


@contextmanager
def placed(task: Task, runtime: Runtime, seed: int) -> Iterator[Strategy]:
    strategy = make_strategy(task, runtime, seed)
    try:
        with torch_switches(runtime.settings, runtime.device), strategy.in_force:
            strategy.setup()
            yield strategy
    finally:
        strategy.teardown()


def restore_callbacks(context: Context, saved: Checkpoint, storage: Storage) -> None:
    parts: dict[str, Any] = {f"callback/{name}": x for name, x in context.callbacks.items()}
    parts["progress"] = ProgressState(context)
    parameters = dict(context.task.named_parameters(remove_duplicate=False))
    for name, state in saved.get("state", {}).items():
        if name in parts:
            parts[name].load_state_dict(storage.fetch(state, parameters))


def named(parts: Sequence[T] | Mapping[str, T]) -> dict[str, T]:
    """Names a list's entries by class, like EMA and EMA_1, for their states in a checkpoint."""
    if isinstance(parts, Mapping):
        return dict(parts)
    by_name, seen = {}, Counter[str]()
    for part in parts:
        kind = type(part).__name__
        by_name[f"{kind}_{seen[kind]}" if seen[kind] else kind] = part
        seen[kind] += 1
    return by_name
