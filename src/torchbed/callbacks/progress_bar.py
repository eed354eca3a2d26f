import logging
import math
import shutil
import sys
import time
from datetime import timedelta

from torchbed.engine import Callback, Context
from torchbed.utils.hints import Amount

log = logging.getLogger(__name__)

WIDTH = 20


class ProgressBar(Callback):
    """One line per epoch and, in a terminal, a live bar below them."""

    def __init__(self, refresh_seconds: Amount = 0.2) -> None:
        self.refresh_seconds = refresh_seconds

    def on_fit_start(self, context: Context) -> None:
        self._live = context.is_main and sys.stdout.isatty()
        self._started, self._first_step = time.monotonic(), context.progress.step
        self._due = 0.0 if self._live else math.inf

    def on_step_end(self, context: Context) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self.refresh_seconds
            done, total = context.progress.step_in_epoch, context.steps_per_epoch
            filled = min(WIDTH, WIDTH * done // total) if total else 0
            bar = f"[{'#' * filled:.<{WIDTH}}] {done}/{total or '?'}"
            self._draw(self._line(context, bar, live=True))

    def on_epoch_end(self, context: Context) -> None:
        self._draw("")
        if context.is_main:
            log.info("%s", self._line(context, f"step {context.progress.step}", live=False))

    def on_fit_end(self, context: Context) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        if self._live:  # the cursor stays at the line's start, where the next message begins
            sys.stdout.write(f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K\r")
            sys.stdout.flush()

    def _line(self, context: Context, position: str, live: bool) -> str:
        progress, metrics = context.progress, context.metrics
        rate = (progress.step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        parts = [f"epoch {progress.epoch + 1}/{context.max_epochs or '?'}", position]
        parts.append(f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s")
        if context.total_steps and rate:
            left = max(context.total_steps - progress.step, 0) / rate
            parts.append(f"{timedelta(seconds=round(left))} left")
        training = [n for n in metrics if n.startswith("train/") and n.endswith("_step") == live]
        names = [*training, *(name for name in metrics if name.startswith("val/"))]
        return "  ".join([*parts, *(f"{name} {metrics[name]:.4f}" for name in names[:6])])
