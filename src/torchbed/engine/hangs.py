"""Turns a collective's timeout into an error that names the rank which didn't come."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torchbed.engine import rendezvous
from torchbed.utils.errors import SystemFault
from torchbed.utils.text import list_some

ANSWER_SECONDS = 5  # for the ranks that were waiting too

# gloo's errors are plain RuntimeErrors, which only their text tells apart.
_TIMEOUT = re.compile("Timed out waiting|Application timeout")
_FROM_GLOO = re.compile("gloo/transport|caused pair closure")


@contextmanager
def naming_hung_ranks() -> Iterator[None]:
    """The first rank to time out drops its connections, so all that wait fail at once.

    Each of them says so in the store. Whoever doesn't is somewhere else.
    """
    try:
        yield
    except RuntimeError as error:
        if rendezvous.store is None or not _FROM_GLOO.search(str(error)):
            raise
        if (hung := _hung_ranks(bool(_TIMEOUT.search(str(error))))) is None:
            raise
        who = f"Rank {list_some(list(map(str, hung)))} hangs, or is slow"
        raise SystemFault(
            f"{who if hung else 'The ranks wait in different collectives'}: the others waited "
            "for trainer.timeout. If a step or a callback may take that long, raise it."
        ) from error


def _hung_ranks(has_timed_out: bool) -> list[int] | None:
    """None if no rank has timed out: then one has failed, and reports that itself."""
    store, size = rendezvous.store, int(os.environ["WORLD_SIZE"])

    def absent() -> list[int]:
        return [rank for rank in range(size) if not store.check([f"waiting/{rank}"])]

    with suppress(RuntimeError):  # the main rank may hold the store
        store.set_timeout(timedelta(seconds=ANSWER_SECONDS))
        store.set(f"waiting/{os.environ['RANK']}", "")
        if has_timed_out:
            store.set("timed out", "")
        if not _comes_true(lambda: store.check(["timed out"]), seconds=2):
            return None
        _comes_true(lambda: len(absent()) < 2, ANSWER_SECONDS)
        return absent()
    return [0] if has_timed_out else None


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_true
