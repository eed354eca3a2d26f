"""What the trainer asks of tasks, data, callbacks and loggers."""

from torchbed.engine.contracts.data import BatchedDataset, Data, Spec
from torchbed.engine.contracts.outputs import Mean, StepOutput, Sum
from torchbed.engine.contracts.plugins import Callback, Context, Logger, Stateful
from torchbed.engine.contracts.progress import Progress
from torchbed.engine.contracts.task import Optimization, Task

__all__ = [
    "BatchedDataset",
    "Callback",
    "Context",
    "Data",
    "Logger",
    "Mean",
    "Optimization",
    "Progress",
    "Spec",
    "Stateful",
    "StepOutput",
    "Sum",
    "Task",
]
