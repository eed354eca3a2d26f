"""Makes one update per time chunk, and carries the hidden state from each to the next."""

import inspect
from dataclasses import replace
from typing import Any

from torchbed.engine import UsageError
from torchbed.engine.batches import MicroBatch, Window
from torchbed.engine.containers import detached
from torchbed.engine.cursor import Cursor
from torchbed.engine.fit import Fit
from torchbed.engine.metrics import StepResult
from torchbed.engine.task import StepOutput
from torchbed.engine.update import Updater
from torchbed.extras.tbptt.cursor import TimeChunkCursor


def wrap_cursor(cursor: Cursor) -> Cursor:
    if not cursor.runtime.settings.truncated_bptt_steps:
        return cursor
    return TimeChunkCursor(cursor.data, cursor.runtime, cursor.options)


def before_fit(fit: Fit) -> None:
    if not isinstance(fit.cursor, TimeChunkCursor):
        return
    try:
        inspect.signature(fit.task.training_step).bind_partial(hidden=None)
    except TypeError:
        raise UsageError(
            "trainer.truncated_bptt_steps needs a training_step(batch, hidden), which "
            f"{type(fit.task).__name__} lacks. Set it to null."
        ) from None
    fit.updater = ChunkUpdater(fit.updater, fit.cursor)


class ChunkUpdater(Updater):
    """The cursor holds the hidden states, since a checkpoint between two chunks must keep them."""

    def __init__(self, plain: Updater, cursor: TimeChunkCursor) -> None:
        vars(self).update(vars(plain))
        self.cursor = cursor

    def update(self, window: Window) -> list[StepResult]:
        pairs = zip(window, self.cursor.hidden, strict=True)
        self._window = [replace(each, kwargs={"hidden": hidden}) for each, hidden in pairs]
        self._returned: dict[tuple[str | None, int], Any] = {}  # by objective and batch
        results = super().update(self._window)
        for (_, place), hidden in self._returned.items():
            if hidden is not None:
                self.cursor.hidden[place] = hidden
        return results

    def forward(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        output: Any = super().forward(micro_batch, objective)
        place = [id(each) for each in self._window].index(id(micro_batch))
        hidden = output.get("hidden") if hasattr(output, "get") else None
        self._returned.setdefault((objective, place), detached(hidden))  # A closure calls again.
        return output
