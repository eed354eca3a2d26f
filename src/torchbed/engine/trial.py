"""Training steps outside an update: to build lazy modules, and to learn what a step returns."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn.parameter import is_lazy

from torchbed.engine import rng
from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.feeds import Cursor, MicroBatch
from torchbed.engine.modules import unchanged
from torchbed.engine.parallel import Strategy
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some


@dataclass
class Trial:
    task: Task
    strategy: Strategy
    objectives: list[str | None]

    def steps(self, batch: Any) -> dict[str | None, StepOutput]:
        """One forward pass for each objective. Every rank calls this, with None for no batch."""
        outputs = {}
        batches = [] if batch is None else [MicroBatch(batch, 1, 0)]
        for objective in self.objectives:
            kwargs = {} if objective is None else {"objective": objective}
            step = partial(self.task.training_step, **kwargs)
            for _, output in self.strategy.run_steps(step, iter(batches)):
                outputs[objective] = output
        return outputs


def build_lazy_modules(strategy: Strategy, cursor: Cursor, seed: int) -> None:
    """Gives them their shapes, which optimizers, DDP and callbacks need."""
    task = strategy.task
    if not (names := _lazy_names(task)):
        return
    lazy = [task.get_submodule(name.rpartition(".")[0]) for name in names]
    objectives: list[str | None] = [None]
    if "objective" in inspect.signature(task.training_step).parameters:
        returned: Any = task.configure_optimizers()
        entries = returned if isinstance(returned, list | tuple) else [returned]
        objectives = [getattr(each, "objective", None) for each in entries]
    batch = cursor.first_batch()
    with rng.isolated(rng.derive(seed, "lazy"), strategy.runtime.device), unchanged(task):
        Trial(task, strategy, objectives).steps(batch)
    if left := _lazy_names(task):
        raise UsageError(
            f"The first training step doesn't reach the lazy {list_some(left)}. Give it its "
            "sizes, or call it once in setup."
        )
    for module in lazy:
        if reset := getattr(module, "reset_running_stats", None):
            reset()  # `unchanged` had nothing to go back to


def _lazy_names(task: Task) -> list[str]:
    return [name for name, x in (*task.named_parameters(), *task.named_buffers()) if is_lazy(x)]
