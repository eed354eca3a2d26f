import logging
import math
import sys
import time
from datetime import timedelta
from typing import Any

from rich import progress_bar
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from torchbed.engine import Callback, Context
from torchbed.utils.hints import Amount
from torchbed.utils.terminal import ERASE_LINE, for_terminal, in_notebook
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

WIDTH = 20  # of the bar, in characters
MAX_METRICS = 6


class ProgressBar(Callback):
    """Logs one line per epoch. A terminal or a notebook also gets a live bar."""

    def __init__(self, refresh_seconds: Amount = 0.2) -> None:
        self.refresh_seconds = refresh_seconds

    def on_fit_start(self, context: Context) -> None:
        is_watched = context.is_main and (in_notebook() or sys.stdout.isatty())
        self._live = _LiveLine() if is_watched else None
        self._started, self._first_step = time.monotonic(), context.progress.step
        self._due = 0.0 if is_watched else math.inf

    def on_step_end(self, context: Context) -> None:
        if self._live and time.monotonic() >= self._due:
            self._due = time.monotonic() + self.refresh_seconds
            self._live.show(self._bar(context, in_epoch=True))

    def on_epoch_end(self, context: Context) -> None:
        self._finish_bar(context)
        if context.is_main:
            status = self._status(context, in_epoch=False)
            log.info("%s  step %d  %s", _epoch(context), context.progress.step, status)

    def on_fit_end(self, context: Context) -> None:
        self._finish_bar(context)

    def _finish_bar(self, context: Context) -> None:
        if self._live:
            self._live.finish(self._bar(context, in_epoch=False))

    def _bar(self, context: Context, in_epoch: bool) -> Table:
        done, total = context.progress.step_in_epoch, context.steps_per_epoch
        line = Table.grid(expand=True)
        line.add_column(no_wrap=True)
        line.add_column(width=WIDTH)
        line.add_column(no_wrap=True, overflow="crop", ratio=1)
        line.add_row(
            Text(f"{_epoch(context)}  ["),
            progress_bar.ProgressBar(total=total, completed=done, width=WIDTH),
            Text(f"] {done}/{total or '?'}  {self._status(context, in_epoch)}"),
        )
        return line

    def _status(self, context: Context, in_epoch: bool) -> str:
        """The speed, the time left, and the metrics: the latest step's within an epoch."""
        step, metrics = context.progress.step, context.metrics
        rate = (step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        parts = [f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s"]
        if context.total_steps and rate:
            left = max(context.total_steps - step, 0) / rate
            parts.append(f"{timedelta(seconds=round(left))} left")
        names = [n for n in metrics if n.startswith("train/") and n.endswith("_step") == in_epoch]
        names += [name for name in metrics if name.startswith("val/")]
        parts += [f"{printable(name)} {metrics[name]:.4f}" for name in names[:MAX_METRICS]]
        return "  ".join(parts)


class _LiveLine:
    """One line that is redrawn in place.

    Not rich's `Live`, which hides the cursor and redirects stdout until it is stopped, and needs
    ipywidgets in a notebook. A run that fails or is killed would never stop it.
    """

    def __init__(self) -> None:
        self._output: Any = None
        if in_notebook():
            from IPython.display import display

            self._output = display(Text(), display_id=True)

    def show(self, line: RenderableType) -> None:
        if self._output:
            self._output.update(line)
        else:
            self._write(for_terminal(line).partition("\n")[0])

    def finish(self, line: RenderableType) -> None:
        """A notebook keeps `line`. A terminal clears it, since the log says the same."""
        if self._output:
            self._output.update(line)
        else:
            self._write("")

    def _write(self, text: str) -> None:
        # The cursor returns to the line's start, where the next message overwrites it.
        sys.stdout.write(f"\r{text}{ERASE_LINE}\r")
        sys.stdout.flush()


def _epoch(context: Context) -> str:
    return f"epoch {context.progress.epoch + 1}/{context.max_epochs or '?'}"
