"""How a task is spread over devices. `strategy.py` has the interface."""

from torchbed.engine.contracts import Task
from torchbed.engine.parallel.data_parallel import DataParallel
from torchbed.engine.parallel.ddp import DDP
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

__all__ = ["Strategy", "make_strategy"]


def make_strategy(task: Task, runtime: Runtime, seed: int = 0) -> Strategy:
    """Chooses a strategy and applies it to the task. Optimizers are built after this."""
    strategy = _choose(task, runtime, seed)
    strategy.setup()
    return strategy


def _choose(task: Task, runtime: Runtime, seed: int) -> Strategy:
    if runtime.may_shard:
        from torchbed.engine.parallel.fsdp import FSDP, ranks_by_node  # a slow import

        if len((rows := ranks_by_node(runtime))[0]) > 1:
            return FSDP(task, runtime, seed, rows)
    if task.trainer_shards:
        raise UsageError(
            "An earlier fit has sharded this task. Keep strategy='fsdp', or load a checkpoint into "
            "a new task."
        )
    if runtime.world_size > 1:
        return DDP(task, runtime, seed)
    kind = DataParallel if len(runtime.devices) > 1 else Strategy
    return kind(task, runtime, seed)
