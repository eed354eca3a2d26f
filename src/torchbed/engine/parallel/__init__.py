"""How a task is spread over devices. `strategy.py` has the interface."""

from importlib import import_module

from torchbed import extras
from torchbed.engine.contracts import Task
from torchbed.engine.parallel.ddp import DDP
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime

__all__ = ["Strategy", "make_strategy"]


def make_strategy(task: Task, runtime: Runtime, seed: int = 0) -> Strategy:
    """Chooses the strategy. An extra declines where it has nothing to do, as on one device."""
    if extra := extras.with_strategy(runtime.settings.strategy):
        module = import_module(f"{extra.__name__}.strategy")
        if strategy := module.make_strategy(task, runtime, seed):
            return strategy
    return (DDP if runtime.world_size > 1 else Strategy)(task, runtime, seed)
