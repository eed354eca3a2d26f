"""The one message per update that ranks exchange on the host: who has samples, and who would stop.

A rank sends it before an update and reads the answers afterwards, so it normally doesn't wait.
"""

from collections.abc import Callable
from typing import NamedTuple

from torchbed.engine.ranks import Ranks

UNREAD = -1  # A rank sends this as its counts if it has not read its next batches yet.


class Wishes(NamedTuple):
    signum: int = 0  # the number of the stop signal that has come, or 0
    save: bool = False
    stop: bool = False


class Status(NamedTuple):
    batches: int = UNREAD  # how many batches the rank's next window has
    filled: int = UNREAD  # how many of those have samples
    wishes: Wishes = Wishes()


class StatusExchange:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._own = self._sent = Status()
        self._answers: Callable[[], list[list[float]]] = list
        self._wishes = Wishes()  # This rank keeps its wishes until all have acted on them.
        self._has_sent_early = False

    def agree(self, wishes: Wishes, wait: bool) -> Wishes:
        """After an update: what all ranks do now. With `wait`, that is what any of them wishes.

        Otherwise only a rank with a wish waits. If all have one, they act at once. If some have
        gone on, the others follow them, and all act after the next update.
        """
        self._wishes = wishes
        is_due = any(any(status.wishes) for status in self._received())
        if not (wait or is_due or any(wishes)):
            return Wishes()
        self._send(Status(wishes=wishes))
        statuses = self._received()
        if any(status.batches != UNREAD for status in statuses):
            self._has_sent_early = True
            return Wishes()
        self._answers, self._wishes = list, Wishes()
        return Wishes(*map(max, zip(*(status.wishes for status in statuses), strict=True)))

    def announce(self, batches: int, filled: int) -> None:
        """Before an update: tells the others of this rank's window, and doesn't wait."""
        self._own = Status(batches, filled, self._wishes)
        if not self._has_sent_early:
            self._send(self._own)
        self._has_sent_early = False

    def longest_window(self, full: int) -> tuple[int, bool]:
        """The most batches that any rank has announced, and whether any of them has samples."""

        def is_full(status: Status) -> bool:
            return status.batches == full and status.filled > 0

        # One full window settles both, so only a rank whose stream has run out has to wait.
        if is_full(self._sent) or any(map(is_full, self._received())):
            return full, True
        statuses = self.statuses()
        return max(x.batches for x in statuses), any(x.filled for x in statuses)

    def statuses(self) -> list[Status]:
        """What each rank has announced. Every rank must call this."""
        if any(status.batches == UNREAD for status in self._received()):
            self._send(self._own)
        return self._received()

    def _send(self, status: Status) -> None:
        self._sent = status
        self._answers = self.ranks.start_gathering(status.batches, status.filled, *status.wishes)

    def _received(self) -> list[Status]:
        return [
            Status(int(batches), int(filled), Wishes(int(signum), bool(save), bool(stop)))
            for batches, filled, signum, save, stop in self._answers()
        ]
