"""The callback through which a reproduction stops where the run did.

A copy of this file runs inside the snapshot's code, so it may use only what every release has.
"""

import logging
import os
import signal
import sys

from torchbed.engine import Callback, Context
from torchbed.utils import signals

log = logging.getLogger(__name__)


class Control(Callback):
    """Stops at a `history.Point` as a signal does. A limit would change the schedule."""

    def __init__(
        self, stop_at: list[int] | None, out_of_time_at: int | None, snapshot: str | None
    ) -> None:
        self.stop_at, self.out_of_time_at, self.snapshot = stop_at, out_of_time_at, snapshot

    def on_fit_start(self, context: Context) -> None:
        self._end_time_if_there(context)
        if self.snapshot and context.is_main:
            self._warn_of_other_modules(self.snapshot)

    def _warn_of_other_modules(self, snapshot: str) -> None:
        known = (snapshot, *map(os.path.dirname, (__file__, os.__file__, sys.executable)))
        for name, module in list(sys.modules.items()):
            file = str(vars(module).get("__file__")) if type(module) is type(sys) else ""
            is_foreign = os.path.isabs(file) and "-packages" not in file and name[0] != "_"
            if is_foreign and not file.startswith(known):
                log.warning("The snapshot lacks the module %s, so %s runs instead.", name, file)

    def on_step_end(self, context: Context) -> None:
        self._end_time_if_there(context)
        self._stop_if_there(context, 0)

    def on_validation_end(self, context: Context) -> None:
        self._stop_if_there(context, 1)

    def on_epoch_end(self, context: Context) -> None:
        self._stop_if_there(context, 2)

    def _end_time_if_there(self, context: Context) -> None:
        if context.progress.step == self.out_of_time_at:
            context.progress.seconds = 1e12

    def _stop_if_there(self, context: Context, event: int) -> None:
        if self.stop_at and [context.progress.step, event] >= self.stop_at:
            signals.note(signal.SIGTERM)
