from collections.abc import Sequence
from typing import Annotated

from torchbed.engine import Callback, Context
from torchbed.utils.hints import Count
from torchbed.utils.roles import KEEPS_FROZEN


class Freeze(Callback):
    """Keeps the parts that match `patterns` as they are, for good or until an epoch."""

    def __init__(
        self,
        patterns: Annotated[Sequence[str], KEEPS_FROZEN] = (),
        unfreeze_at_epoch: Count | None = None,
    ) -> None:
        self.patterns, self.unfreeze_at_epoch = patterns, unfreeze_at_epoch

    def on_setup(self, context: Context) -> None:
        self.on_epoch_start(context)

    def on_epoch_start(self, context: Context) -> None:
        if not self.patterns:
            return
        if self.unfreeze_at_epoch is not None and context.progress.epoch >= self.unfreeze_at_epoch:
            context.task.unfreeze(*self.patterns)
        else:
            context.task.freeze(*self.patterns)
