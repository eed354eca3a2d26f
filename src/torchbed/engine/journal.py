"""The way of a number from the training step to the loggers."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbed.engine import rng
from torchbed.engine.contracts import Context, Logger
from torchbed.engine.metrics import Means, Outcome
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import Diverged

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, context: Context, runtime: Runtime, loggers: Mapping[str, Logger]) -> None:
        self.context, self.runtime = context, runtime
        self.loggers = dict(loggers) if runtime.is_main else {}
        self.pending: list[tuple[int, list[Outcome]]] = []  # updates whose values are unread
        self.epoch = Means()
        self._started: list[str] = []
        self._warned: set[str] = set()

    def start(self, source: Path | None) -> None:
        for name, logger in self.loggers.items():
            logger.start(self.context.folder or Path(), self.context.config, source)
            self._started.append(name)

    def settle(self) -> dict[str, float]:
        """Reads the pending values from the device, and returns the latest update's means."""
        if not self.pending:
            return {}
        own = [(step, [each.read() for each in outcomes]) for step, outcomes in self.pending]
        self.pending = []
        outcomes: list[Outcome] = []
        # Step by step, so that the sums don't depend on when they are taken.
        for entries in zip(*self.runtime.gather(own), strict=True):
            outcomes = [outcome for _, of_rank in entries for outcome in of_rank]
            for outcome in outcomes:
                if outcome.weight and not math.isfinite(outcome.loss):
                    raise Diverged(f"The loss is {outcome.loss} at step {entries[0][0]}.")
            self.epoch.add(outcomes)
        return Means().add(outcomes).result()

    def epoch_values(self) -> dict[str, Any]:
        self.settle()
        means = self.epoch.result()
        with rng.isolated(self.context.progress.step, self.runtime.device):
            extra = self.context.task.reduce_epoch("train", dict(means), self.epoch.outputs)
        return {f"train/{name}": value for name, value in {**means, **extra}.items()}

    def record(self, values: Mapping[str, Any]) -> None:
        """Adds to the next row, and shows the scalars to the callbacks."""
        self.context.row.update(values)
        self.context.metrics.update(scalars_of(values))

    def write_row(self) -> None:
        row, self.context.row = self.context.row, {}
        step, epoch = self.context.progress.step, max(self.context.progress.epoch, 0)
        if scalars := scalars_of(row):
            self.context.metrics.update(scalars)
            self._tell("log_scalars", scalars, step, epoch)
        for name in sorted(row.keys() - scalars.keys()):
            image = row[name].detach().float().cpu().clamp(0, 1)
            self._tell("log_image", name, image if image.ndim == 3 else image[None], step)

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self._tell("finish", status, metrics)

    def _tell(self, method: str, *args: Any) -> None:
        for name in self._started:
            try:
                getattr(self.loggers[name], method)(*args)
            except Exception as error:
                log.debug("Logger %s failed", name, exc_info=True)
                if name not in self._warned:
                    self._warned.add(name)
                    log.warning("Logger %s failed, and training goes on: %s", name, error)


def scalars_of(values: Mapping[str, Any]) -> dict[str, float]:
    """Leaves out the images."""
    return {name: float(value) for name, value in values.items() if getattr(value, "ndim", 0) < 2}
