"""Ends a job that doesn't react to a stop signal."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchbed.app import logs
from torchbed.app.outcome import Outcome
from torchbed.utils import signals

SAVING_FACTOR = 10  # a save may take that many times as long


class StopDeadline:
    def __init__(self, seconds: float, folder: Path) -> None:
        self.seconds, self.folder = seconds, folder
        self._spent, self._last_look = 0.0, 0.0

    def has_passed(self) -> bool:
        """The clock starts at the first call. Call it often from then on."""
        now = time.monotonic()
        is_saving = any(self.folder.glob("checkpoints/.*.partial"))
        self._spent += (now - (self._last_look or now)) / (SAVING_FACTOR if is_saving else 1)
        self._last_look = now
        return self._spent > self.seconds

    def outcome(self, signum: int, where: str = "") -> Outcome:
        error = (
            f"The job didn't stop within trainer.stop_timeout ({self.seconds:g} s), so it was "
            f"ended{where}. It continues from its last checkpoint."
        )
        return Outcome("interrupted", signum=signum, error=error)


@contextmanager
def enforcing(deadline: StopDeadline, conclude: Callable[[Outcome], None]) -> Iterator[None]:
    """For a job in this process. Past the deadline, a thread calls `conclude` and exits."""
    # Python runs no handler while the main thread is stuck in C, but it still writes to this.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    is_over = threading.Event()

    def watch() -> None:
        while not (signals.received or is_over.is_set()):
            if (signum := reader.recv(1)[0]) in signals.STOP_SIGNALS:
                signals.note(signum)
        while not is_over.wait(0.05):
            if deadline.has_passed():
                _end_process(deadline.outcome(signals.received, _main_thread_place()), conclude)

    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if hasattr(os, "register_at_fork"):  # a signal to a worker is none to the job
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            is_over.set()
            writer.send(b"\0")
            thread.join()


def _main_thread_place() -> str:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    place = traceback.extract_stack(frame, limit=1)[0]
    return f" in {place.name} ({place.filename}, line {place.lineno})"


def _end_process(outcome: Outcome, conclude: Callable[[Outcome], None]) -> None:
    try:
        conclude(outcome)
        logs.flush()
    finally:
        signals.kill_children()
        os._exit(outcome.exit_code)
