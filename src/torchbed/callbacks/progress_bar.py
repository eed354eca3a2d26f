import logging
import math
import sys
import time
from datetime import timedelta
from typing import Annotated, Any

from rich import progress_bar
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from torchbed.engine import Callback, Context, Role
from torchbed.utils.hints import Amount
from torchbed.utils.monitor import without_matrices
from torchbed.utils.terminal import ERASE_LINE, for_terminal, in_notebook
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

WIDTH = 20  # of the bar, in characters
MAX_METRICS = 6
LOG_SECONDS = 10


class ProgressBar(Callback):
    """Logs a line for each epoch and each validation.

    In between, a terminal or a notebook gets a live bar, and a log a line every `log_seconds`.
    """

    def __init__(
        self,
        refresh_seconds: Amount = 0.2,
        log_seconds: Annotated[Amount | None, Role.NEUTRAL] = None,
    ) -> None:
        self.refresh_seconds = refresh_seconds
        self.log_seconds = LOG_SECONDS if log_seconds is None else log_seconds

    def on_fit_start(self, context: Context) -> None:
        is_watched = context.is_main and (in_notebook() or sys.stdout.isatty())
        self._live = _LiveLine() if is_watched else None
        self._started, self._first_step = time.monotonic(), context.progress.step
        self._due = 0.0 if is_watched else self._started + self.log_seconds

    def on_epoch_start(self, context: Context) -> None:
        if context.progress.step == 0 and _validation_names(context):  # by validate_on_start
            self._log_line(context, _validation_names(context))

    def on_step_end(self, context: Context) -> None:
        if time.monotonic() < self._due:
            return
        if self._live:
            self._due = time.monotonic() + self.refresh_seconds
            self._live.show(self._bar(context, in_epoch=True))
        else:
            self._log_line(context, _training_names(context, of_step=True))

    def on_validation_end(self, context: Context) -> None:
        if not context.progress.epoch_done:  # else the epoch's line follows at once
            latest_loss = _training_names(context, of_step=True)[:1]
            self._log_line(context, latest_loss + _validation_names(context))

    def on_epoch_end(self, context: Context) -> None:
        self._finish_bar(context)
        is_current = context.progress.validated_step == context.progress.step
        validation = _validation_names(context) if is_current else []
        self._log_line(context, _training_names(context, of_step=False) + validation)

    def on_fit_end(self, context: Context) -> None:
        self._finish_bar(context)
        ends_between_checks = context.progress.validated_step != context.progress.step
        if ends_between_checks and (names := _validation_names(context)):
            self._log_line(context, names)

    def _log_line(self, context: Context, names: list[str]) -> None:
        if not self._live:
            self._due = time.monotonic() + self.log_seconds
        if context.is_main:
            step = f"step {context.progress.step}/{context.total_steps or '?'}"
            log.info("%s", "  ".join([_epoch(context), step, *self._status(context, names)]))

    def _finish_bar(self, context: Context) -> None:
        if self._live:
            self._live.finish(self._bar(context, in_epoch=False))

    def _bar(self, context: Context, in_epoch: bool) -> Table:
        done, total = context.progress.step, context.total_steps
        if not total:  # a run with no known end
            done, total = context.progress.step_in_epoch, context.steps_per_epoch
        names = _training_names(context, of_step=in_epoch) + _validation_names(context)
        line = Table.grid(expand=True)
        line.add_column(no_wrap=True)
        line.add_column(width=WIDTH)
        line.add_column(no_wrap=True, overflow="crop", ratio=1)
        line.add_row(
            Text(f"{_epoch(context)}  ["),
            progress_bar.ProgressBar(total=total, completed=done, width=WIDTH),
            Text(f"] {done}/{total or '?'}  {'  '.join(self._status(context, names))}"),
        )
        return line

    def _status(self, context: Context, names: list[str]) -> list[str]:
        """The speed, the time left, and the metrics of these names."""
        step, metrics = context.progress.step, context.metrics
        rate = (step - self._first_step) / max(time.monotonic() - self._started, 1e-9)
        parts = []
        if rate:
            parts.append(f"{rate:.3g} steps/s" if rate < 100 else f"{rate:.0f} steps/s")
        if context.total_steps and rate:
            left = max(context.total_steps - step, 0) / rate
            parts.append(f"{timedelta(seconds=round(left))} left")
        return parts + [f"{printable(name)} {metrics[name]:.4f}" for name in names[:MAX_METRICS]]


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
    epochs = context.max_epochs
    if context.total_steps and context.steps_per_epoch:  # max_steps may end the run first
        left = context.total_steps - context.progress.step + context.progress.step_in_epoch
        by_steps = context.progress.epoch + math.ceil(left / context.steps_per_epoch)
        epochs = min(epochs or by_steps, by_steps)
    return f"epoch {context.progress.epoch + 1}/{epochs or '?'}"


def _training_names(context: Context, of_step: bool) -> list[str]:
    return [n for n in context.metrics if n.startswith("train/") and n.endswith("_step") == of_step]


def _validation_names(context: Context) -> list[str]:
    return without_matrices([name for name in context.metrics if name.startswith("val/")])
