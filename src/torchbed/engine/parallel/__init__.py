"""How a task is spread over devices. `strategy.py` has the interface."""

from torchbed.engine.contracts import Task
from torchbed.engine.parallel.data_parallel import DataParallel
from torchbed.engine.parallel.ddp import DDP
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime

__all__ = ["Strategy", "make_strategy"]


def make_strategy(task: Task, runtime: Runtime) -> Strategy:
    """Chooses a strategy and applies it to the task. Optimizers are built after this."""
    if runtime.world_size > 1:
        strategy: Strategy = DDP(task, runtime)
    elif len(runtime.devices) > 1:
        strategy = DataParallel(task, runtime)
    else:
        strategy = Strategy(task, runtime)
    strategy.setup()
    return strategy
