"""How long a run is, when it validates, and when it has ended."""

import logging
import math
from typing import NamedTuple

from torchbed.engine.contracts import Progress
from torchbed.utils.errors import UsageError
from torchbed.utils.settings import Settings

log = logging.getLogger(__name__)


class RunLength(NamedTuple):
    """None stands for what the data and the limits leave unknown."""

    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None
    ends_by_epochs: bool


def run_length(settings: Settings, steps_per_epoch: int | None) -> RunLength:
    max_steps, max_epochs = settings.max_steps, settings.max_epochs
    if not steps_per_epoch:
        if isinstance(settings.val_check_interval, float):
            raise UsageError("data.train has no length: give trainer.val_check_interval in steps.")
        return RunLength(max_steps, max_epochs, steps_per_epoch, ends_by_epochs=False)
    if max_epochs and (steps := max_epochs * steps_per_epoch) <= (max_steps or math.inf):
        if max_steps and steps < max_steps:
            log.warning(
                "trainer.max_epochs ends the run at step %d, before trainer.max_steps. "
                "Set it to null to go on.",
                steps,
            )
        return RunLength(steps, max_epochs, steps_per_epoch, ends_by_epochs=True)
    epochs = math.ceil(max_steps / steps_per_epoch) if max_steps else None
    return RunLength(max_steps, epochs, steps_per_epoch, ends_by_epochs=False)


def ended_by(settings: Settings, progress: Progress, seconds: float) -> str | None:
    """The key of the limit or the callback that has ended training. None while it goes on."""
    if settings.max_steps and progress.step >= settings.max_steps:
        return "trainer.max_steps"
    if settings.max_epochs and progress.full_epochs >= settings.max_epochs:
        return "trainer.max_epochs"
    if settings.max_seconds and seconds >= settings.max_seconds:
        return "trainer.max_time"
    if progress.stop_requests and progress.full_epochs >= settings.min_epochs:
        return f"callbacks.{progress.stop_requests[0]}"
    return None


def check_limits(settings: Settings, progress: Progress) -> None:
    """Refuses a limit that a continued run has passed."""
    for name, done in (("max_epochs", progress.epoch + 1), ("max_steps", progress.step)):
        if (limit := getattr(settings, name)) and limit < done:
            raise UsageError(
                f"trainer.{name}={limit}, but the checkpoint is at {done} already. "
                "Raise the limit, or continue from an earlier checkpoint."
            )


def check_has_trained(settings: Settings, progress: Progress, seconds: float) -> None:
    if progress.step > progress.empty_steps or not settings.limit_train_batches:
        return
    cause = f"{ended_by(settings, progress, seconds) or 'trainer.max_time'} ended it first"
    if progress.step:
        cause = "every batch was skipped, or had a weight of 0"
    raise UsageError(f"The fit made no update: {cause}.")


def validates_epoch(settings: Settings, progress: Progress) -> bool:
    """Whether the epoch ends with a validation."""
    return not settings.val_check_interval and _is_validation_epoch(settings, progress)


def validates_step(settings: Settings, progress: Progress, steps_per_epoch: int | None) -> bool:
    """Whether `val_check_interval` asks for a validation now."""
    interval = settings.val_check_interval
    if not interval or progress.validated_step == progress.step or not progress.step_in_epoch:
        return False
    if settings.check_val_every_n_epoch and not _is_validation_epoch(settings, progress):
        return False
    if isinstance(interval, int):
        return progress.step % interval == 0
    steps = interval * (steps_per_epoch or 1) - 1e-9  # a little less, against rounding
    return progress.step_in_epoch // steps > (progress.step_in_epoch - 1) // steps


def _is_validation_epoch(settings: Settings, progress: Progress) -> bool:
    every = settings.check_val_every_n_epoch
    return every is not None and (progress.epoch + 1) % every == 0
