"""How long a run is and how far it has come, which decides when it validates and ends."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchbed.engine import devices
from torchbed.utils.errors import UsageError, warn_once
from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


class RunLength(NamedTuple):
    """None stands for what the data and the limits leave unknown."""

    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None
    ends_by_epochs: bool = False

    @classmethod
    def of(cls, settings: Settings, steps_per_epoch: int | None) -> Self:
        max_steps, max_epochs = settings.max_steps, settings.max_epochs
        if not steps_per_epoch:
            if isinstance(settings.val_check_interval, float):
                raise UsageError(
                    "data.train has no length: give trainer.val_check_interval in steps."
                )
            return cls(max_steps, max_epochs, steps_per_epoch)
        if max_epochs and (steps := max_epochs * steps_per_epoch) <= (max_steps or math.inf):
            if max_steps and steps < max_steps:
                log.warning(
                    "trainer.max_epochs ends the run at step %d, before trainer.max_steps. "
                    "Set it to null to go on.",
                    steps,
                )
            return cls(steps, max_epochs, steps_per_epoch, ends_by_epochs=True)
        return cls(max_steps, max_steps and math.ceil(max_steps / steps_per_epoch), steps_per_epoch)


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
    # These three are brought up to date at logging steps.
    empty_steps: int = 0  # the steps in which no batch counted
    samples: int = 0  # of all ranks
    loss_weight: float = 0.0  # the sum of the steps' `weight`, such as their tokens

    @property
    def full_epochs(self) -> int:
        return self.epoch + self.epoch_done

    def ended_by(self, settings: Settings, seconds: float) -> str | None:
        """The key of the limit or the callback that has ended training. None while it goes on."""
        if settings.max_steps and self.step >= settings.max_steps:
            return "trainer.max_steps"
        if settings.max_epochs and self.epoch + self.epoch_done >= settings.max_epochs:
            return "trainer.max_epochs"
        if settings.max_seconds and seconds >= settings.max_seconds:
            return "trainer.max_time"
        if self.stop_requests and self.full_epochs >= settings.min_epochs:
            return f"callbacks.{self.stop_requests[0]}"
        return None

    def ends_with_validation(self, settings: Settings) -> bool:
        """Whether the present epoch does."""
        return not settings.val_check_interval and self._is_validation_epoch(settings)

    def is_validation_due(self, settings: Settings, steps_per_epoch: int | None) -> bool:
        """Whether `val_check_interval` asks for a validation now."""
        interval = settings.val_check_interval
        if not interval or self.validated_step == self.step or not self.step_in_epoch:
            return False
        if settings.check_val_every_n_epoch and not self._is_validation_epoch(settings):
            return False
        if isinstance(interval, int):
            return self.step % interval == 0
        steps = interval * (steps_per_epoch or 1) - 1e-9  # A little less guards against rounding.
        return self.step_in_epoch // steps > (self.step_in_epoch - 1) // steps

    def refuse_passed_limits(self, settings: Settings) -> None:
        for name, done in (("max_epochs", self.epoch + 1), ("max_steps", self.step)):
            if (limit := getattr(settings, name)) and limit < done:
                raise UsageError(
                    f"trainer.{name}={limit}, but the checkpoint is at {done} already. "
                    "Raise the limit, or continue from an earlier checkpoint."
                )

    def refuse_untrained(self, settings: Settings, seconds: float) -> None:
        if self.step == self.empty_steps and settings.limit_train_batches:
            cause = f"{self.ended_by(settings, seconds) or 'trainer.max_time'} ended it first"
            if self.step:
                cause = "every batch was skipped, or had a weight of 0"
            raise UsageError(f"The fit made no update: {cause}.")

    def _is_validation_epoch(self, settings: Settings) -> bool:
        every = settings.check_val_every_n_epoch
        return every is not None and (self.epoch + 1) % every == 0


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
