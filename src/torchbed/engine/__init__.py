"""The trainer: plain PyTorch, usable from a script or a notebook without Hydra."""

from torchbed.engine.contracts import (
    BatchedDataset,
    Callback,
    Context,
    Data,
    Logger,
    Optimization,
    Task,
)
from torchbed.engine.fit import Result
from torchbed.engine.rng import seed_everything
from torchbed.engine.trainer import Trainer

__all__ = [
    "BatchedDataset",
    "Callback",
    "Context",
    "Data",
    "Logger",
    "Optimization",
    "Result",
    "Task",
    "Trainer",
    "seed_everything",
]
