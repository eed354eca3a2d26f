"""Makes the data and the task ready, for a fit or for an evaluation."""

from torchbed.engine import rng
from torchbed.engine.contracts import Data, Spec, Task
from torchbed.engine.lightning_habits import check_habits
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import forget_messages


def set_up(task: Task, data: Data, runtime: Runtime, seed: int, trained_on: Spec | None) -> None:
    forget_messages()
    check_habits(task, data)
    if type(data).prepare is not Data.prepare:
        with runtime.first_on_machine(type(data).__qualname__):
            if runtime.local_rank == 0:
                data.prepare()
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
