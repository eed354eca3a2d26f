"""The trainer: plain PyTorch, usable from a script or a notebook without Hydra."""

from torchbed.engine.callback import Callback, Context, Logger
from torchbed.engine.data import BatchedDataset, Data, Spec
from torchbed.engine.fit import Result
from torchbed.engine.rng import seed_everything
from torchbed.engine.task import Mean, Optimization, Sum, Task
from torchbed.engine.trainer import Trainer
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import Mode, Monitor
from torchbed.utils.roles import Fixed, Role

__all__ = [
    "BatchedDataset",
    "Callback",
    "Context",
    "Data",
    "Fixed",
    "Logger",
    "Mean",
    "Mode",
    "Monitor",
    "Optimization",
    "Result",
    "Role",
    "Spec",
    "Sum",
    "Task",
    "Trainer",
    "UsageError",
    "seed_everything",
]
