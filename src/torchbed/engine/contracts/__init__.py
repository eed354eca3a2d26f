"""What the trainer asks of tasks, data, callbacks and loggers."""

from torchbed.engine.contracts.data import BatchedDataset, Data, Spec
from torchbed.engine.contracts.plugins import Callback, Context, Logger, Stateful
from torchbed.engine.contracts.progress import Progress
from torchbed.engine.contracts.task import Optimization, StepOutput, Task

__all__ = [
    "BatchedDataset",
    "Callback",
    "Context",
    "Data",
    "Logger",
    "Optimization",
    "Progress",
    "Spec",
    "Stateful",
    "StepOutput",
    "Task",
]
