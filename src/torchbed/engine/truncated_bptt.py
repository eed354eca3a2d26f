"""Carries the hidden state from one time chunk's update to the next."""

import inspect

from torchbed.engine.contracts import Task
from torchbed.engine.feeds import TimeChunkCursor
from torchbed.engine.step_output import StepResult
from torchbed.engine.update import UpdaterLike, Window
from torchbed.utils.errors import UsageError


class TruncatedBPTT:
    """The cursor holds the state, since a checkpoint between two chunks must keep it."""

    def __init__(self, updater: UpdaterLike, cursor: TimeChunkCursor, task: Task) -> None:
        self.updater, self.cursor = updater, cursor
        try:
            inspect.signature(task.training_step).bind_partial(hidden=None)
        except TypeError:
            raise UsageError(
                f"trainer.truncated_bptt_steps needs a training_step(batch, hidden), which "
                f"{type(task).__name__} lacks. Set it to null."
            ) from None

    def update(self, window: Window) -> list[StepResult]:
        hidden = self.cursor.hidden  # one entry for each batch of the window
        pairs = zip(window, hidden, strict=True)
        results = self.updater.update([each._replace(kwargs={"hidden": h}) for each, h in pairs])
        for index, result in enumerate(results):  # the window's, for one objective after another
            if result.hidden is not None:
                hidden[index % len(window)], result.hidden = result.hidden, None
        return results
