"""Stop signals. The handler only sets a flag; the loop acts on it between updates."""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType

STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGHUP")
    if hasattr(signal, name)
]

received = 0  # the first stop signal, or 0
_ctrl_c_seen = False


def note(signum: int) -> None:
    """Sets the flag, also for a signal that another process passes on."""
    global received
    received = received or signum


def listen() -> None:
    """Catches the stop signals from now on."""
    for signum in STOP_SIGNALS:
        is_nohup = signum.name == "SIGHUP" and signal.getsignal(signum) == signal.SIG_IGN
        if not is_nohup:
            signal.signal(signum, _handle)
    if hasattr(signal, "pthread_sigmask"):  # ranks are started with these signals blocked
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def listening() -> Iterator[None]:
    """Catches the stop signals in a block, unless the program does already."""
    global received, _ctrl_c_seen
    previous = {signum: signal.getsignal(signum) for signum in STOP_SIGNALS}
    if _handle in previous.values() or threading.current_thread() is not threading.main_thread():
        yield
        return
    listen()
    try:
        yield
    finally:
        received, _ctrl_c_seen = 0, False
        for signum, handler in previous.items():
            signal.signal(signum, handler or signal.SIG_DFL)


@contextmanager
def shielded() -> Iterator[None]:
    """Processes started in this block don't receive stop signals.

    A signal to the process group would otherwise kill loader workers before the update ends.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    _kill_workers_at_exit(os.getpid())
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def kill_children(daemons_only: bool = False) -> None:
    for child in multiprocessing.active_children():
        if (child.daemon or not daemons_only) and child.pid:
            with suppress(OSError):
                os.kill(child.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


@cache
def _kill_workers_at_exit(pid: int) -> None:
    # multiprocessing ends its daemons with SIGTERM, and would wait for ever for shielded ones.
    multiprocessing.util.Finalize(None, kill_children, args=(True,), exitpriority=0)


def _handle(signum: int, frame: FrameType | None) -> None:
    global _ctrl_c_seen
    if signum == signal.SIGINT:
        if _ctrl_c_seen:
            kill_children()
            os._exit(128 + signum)
        _ctrl_c_seen = True
        if multiprocessing.parent_process() is None:
            with suppress(OSError):
                os.write(2, b"\nSaving after this update. Ctrl-C again quits at once.\n")
    note(signum)
