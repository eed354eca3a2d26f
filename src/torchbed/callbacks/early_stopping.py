import logging
import math
from typing import Annotated, Any

from torchbed.engine import Callback, Context, Mode, Monitor
from torchbed.utils.hints import Amount, Count
from torchbed.utils.roles import DECIDES_SCORES

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops after `patience` checks in a row that don't beat the best by `min_delta`."""

    monitor: Monitor

    def __init__(
        self,
        monitor: Annotated[str | None, DECIDES_SCORES] = "auto",
        mode: Annotated[Mode, DECIDES_SCORES] = "auto",
        patience: Count = 10,
        min_delta: Amount = 0.0,
    ) -> None:
        self.monitor = Monitor(monitor, mode)
        self.patience, self.min_delta = max(patience, 1), min_delta
        self.best: float | None = None
        self.waited = 0

    def on_fit_start(self, context: Context) -> None:
        if context.has_new_validation and self.monitor.on_validation:
            self.best, self.waited = None, 0
        context.request_stop(self.waited >= self.patience)  # the patience may be a new one

    def on_validation_end(self, context: Context) -> None:
        if self.monitor.on_validation:
            self._check(context)

    def on_epoch_end(self, context: Context) -> None:
        if self.monitor.name and not self.monitor.on_validation:
            self._check(context)

    def on_fit_end(self, context: Context) -> None:
        if self.waited >= self.patience and context.is_main:
            log.info("Early stopping: no better %s in %d checks.", self.monitor.name, self.waited)
            step, total = context.progress.step, context.total_steps
            if context.has_fixed_schedule and total and step < total:
                log.warning(
                    "That cuts the learning rate schedule short, at step %d of %d. To run all of "
                    "it, add '~callbacks.%s'.",
                    *(step, total, context.caller),
                )

    def _check(self, context: Context) -> None:
        score = context.metrics.get(str(self.monitor.name), math.nan)
        if self.monitor.improves(score, self.best, self.min_delta):
            self.best, self.waited = score, 0
        else:
            self.waited += 1
        context.request_stop(self.waited >= self.patience)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited = state["best"], state["waited"]
