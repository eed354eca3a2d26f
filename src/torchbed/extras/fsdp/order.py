"""Checks FSDP's rule: all ranks run the same blocks in the same order.

torch doesn't check it. Ranks that break it hang, crash, or mix the weights of two blocks. So each
rank notes every collective before it starts. While it repeats what all ranks did the last time,
that takes no communication. Before anything else, it asks the others.
"""

import json
import textwrap
import threading
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torchbed.engine.distributed import Ranks
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

RULE = "Under trainer=fsdp, all ranks must run the same blocks in the same order"
STALL_SECONDS = 0.5
_SAME_CHOICE = "Make the same choice on each rank, as with random.Random(self.progress.step)"


class Event(NamedTuple):
    text: str  # It completes the sentence "Rank 1 ...".
    fix: str = ""  # The error suggests this if ranks differ here.


_NOTHING = Event("doesn't")


class OrderCheck:
    """Ranks ask through a store, since a rank that didn't ask is stuck in a collective by then."""

    def __init__(self, runtime: Runtime) -> None:
        self.rank, self.world_size = runtime.rank, runtime.world_size
        self.timeout = runtime.settings.timeout_seconds
        self._store = runtime.new_group("gloo").get_group_store()
        self._history: dict[Hashable, list[Event]] = {}  # each section's latest events
        self._expected: list[Event] | None = None  # what the present section did the last time
        self._index = 0  # the next event's place in `_expected`
        self._events = 0  # how many events this rank has noted
        self._asked: list[tuple[int, Event]] = []
        self._store.set(f"asked/{self.rank}", "[]")
        self._store.set(f"stalled/{self.rank}", "0")
        runtime.barrier()

    @contextmanager
    def section(self, name: Hashable) -> Iterator[None]:
        """For code that all ranks are known to enter, and that tends to repeat itself."""
        outer = self._expected, self._index
        self._expected, self._index = self._history.setdefault(name, []), 0
        try:
            yield
            self.note(Event("runs no further block"))
        finally:
            self._expected, self._index = outer

    def note(self, event: Event) -> None:
        """Returns if no rank does something else here. Outside a section, it always asks."""
        expected = [] if self._expected is None else self._expected
        place = slice(self._index, self._index + 1)
        if expected[place] != [event]:
            self._ask(event, *expected[place])
            expected[place] = [event]
        self._index += 1
        self._events += 1

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Meanwhile a thread says how far this rank has come, whenever it stands still."""
        is_over = threading.Event()

        def tell_stalls() -> None:
            before = told = None
            with suppress(RuntimeError):  # The rank that holds the store may have ended.
                while not is_over.wait(STALL_SECONDS):
                    if (position := self._position()) == before and position != told:
                        self._store.set(f"stalled/{self.rank}", str(told := position))
                    before = position

        thread = threading.Thread(target=tell_stalls, name="order check", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _position(self) -> int:
        """A rank that goes on to one of the trainer's own exchanges has also left this point."""
        return self._events + Ranks.exchanges

    def _ask(self, own: Event, expected: Event = _NOTHING) -> None:
        """A rank that has passed this point without asking has done what was `expected`."""
        position, start = self._position(), time.monotonic()
        # Another rank may not have read the previous question yet.
        self._asked = [*self._asked[-1:], (position, own)]
        self._store.set(f"asked/{self.rank}", json.dumps(self._asked))
        waiting = [rank for rank in range(self.world_size) if rank != self.rank]
        while True:
            # A rank says "asked" before it moves on, so "stalled" is read first.
            keys = [f"{kind}/{rank}" for rank in waiting for kind in ("stalled", "asked")]
            values = list(map(json.loads, self._store.multi_get(keys)))
            for rank, stalled, asked in zip(waiting[:], values[::2], values[1::2], strict=True):
                answer = dict(asked).get(position)
                if answer is None and stalled <= position:
                    continue  # It isn't here yet.
                if (other := expected if answer is None else Event(*answer)) != own:
                    raise self._error(own, rank, other)
                waiting.remove(rank)
            if not waiting:
                return
            if (seconds := time.monotonic() - start) > self.timeout:
                raise self._error(own, waiting[0], Event("didn't within trainer.timeout"))
            time.sleep(min(seconds / 10 + 1e-4, 0.1))

    def _error(self, own: Event, rank: int, other: Event) -> UsageError:
        fix = own.fix or other.fix or _SAME_CHOICE
        return UsageError(
            f"{RULE}. Here rank {self.rank} {_short(own)}, and rank {rank} {_short(other)}. {fix}, "
            "or use trainer=ddp."
        )


def _short(event: Event) -> str:
    return textwrap.shorten(event.text, 140, placeholder=" ...")
