"""How far a run has come: for the loop and the callbacks, and for the task."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import devices
from torchbed.utils.errors import UsageError, warn_once


@dataclass
class Progress:
    """How far the run has come. Checkpoints keep every field."""

    epoch: int = -1  # counted from 0
    epoch_done: bool = True
    step: int = 0  # optimizer updates so far
    step_in_epoch: int = 0
    validated_step: int = -1
    seconds: float = 0.0  # of training, up to the last save
    stop_requests: list[str] = field(default_factory=list)  # the callbacks that asked
    empty_steps: int = 0  # those of `step` in which no batch counted; known after a logging step
    samples: int = 0  # of all ranks; known after a logging step
    loss_weight: float = 0.0  # likewise: the sum of the steps' `weight`, such as their tokens

    @property
    def full_epochs(self) -> int:
        return self.epoch + self.epoch_done


class TaskProgress:
    """A task's `self.progress`. It belongs to the weights, so a checkpoint brings its own.

    Compiled code gets tensors in place of the numbers, each of which would compile it anew.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self.set(0, 0, total_steps=1, total_epochs=1)

    @property
    def step(self) -> Any:
        """The updates that are finished."""
        return self._tensors["step"] if self._is_compiled() else self._step

    @property
    def epoch(self) -> Any:
        """Counted from 0."""
        return self._tensors["epoch"] if self._is_compiled() else self._epoch

    @property
    def fraction(self) -> Any:
        """The share of the run that is finished, from 0 to 1."""
        if not (self._total_steps or self._total_epochs):
            raise UsageError(
                "self.progress.fraction needs the run's length, which is unknown with this data "
                "and these limits. Set trainer.max_steps."
            )
        if self._is_compiled():
            return self._tensors["fraction"]
        if not self._total_steps:
            warn_once(
                "data.train has no length, so self.progress.fraction rises only once per epoch. "
                "With trainer.max_steps it rises at every update."
            )
        return self._fraction()

    def set(self, step: int, epoch: int, total_steps: int | None, total_epochs: int | None) -> None:
        self._step, self._epoch = step, epoch
        self._total_steps, self._total_epochs = total_steps, total_epochs
        self._fill_tensors()

    def finish_step(self) -> None:
        self._step += 1
        if self._tensors:
            self._fill_tensors()

    def state_dict(self) -> dict[str, Any]:
        """The arguments of `set`."""
        totals = {"total_steps": self._total_steps, "total_epochs": self._total_epochs}
        return {"step": self._step, "epoch": self._epoch, **totals}

    def keep_tensors_on(self, device: torch.device) -> None:
        exact = torch.float64 if devices.has_float64(device) else torch.float32
        dtypes = {"step": torch.long, "epoch": torch.long, "fraction": exact}
        self._tensors = {n: torch.zeros((), dtype=t, device=device) for n, t in dtypes.items()}
        self._fill_tensors()

    def _fill_tensors(self) -> None:
        values = {"step": self._step, "epoch": self._epoch, "fraction": self._fraction()}
        for name, tensor in self._tensors.items():
            tensor.fill_(values[name])

    def _is_compiled(self) -> bool:
        return torch.compiler.is_compiling() and len(self._tensors) > 0

    def _fraction(self) -> float:
        if self._total_steps:
            return min(self._step / self._total_steps, 1.0)
        return self._epoch / self._total_epochs if self._total_epochs else 0.0
