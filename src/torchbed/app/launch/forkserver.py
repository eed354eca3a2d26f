"""The server from which ranks are forked. It does the slow imports once for all jobs."""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from torchbed.utils import signals

_PRELOAD = "torchbed.app.launch.preload"


def preload_here(modules: Sequence[str]) -> None:
    """For a job that runs in this process."""
    os.environ["TORCHBED_PRELOAD"] = " ".join(modules)
    import_module(_PRELOAD)


def process_context(modules: Sequence[str]) -> Any:
    """A multiprocessing context. On Linux its processes start with `modules` imported."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's; no rank knows it
        multiprocessing.set_start_method(None, force=True)
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    os.environ["TORCHBED_PRELOAD"] = " ".join(modules)
    _start_server()
    return multiprocessing.get_context("forkserver")


@cache
def _start_server() -> None:
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload([_PRELOAD])
    resource_tracker.ensure_running()  # it unblocks signals, so it must start before the block
    with signals.shielded():
        forkserver.ensure_running()
    # Left alone they would outlive us, the server by as long as it takes to unload torch.
    private: Any = (forkserver, resource_tracker)
    for pid in (private[1]._resource_tracker._pid, private[0]._forkserver._forkserver_pid):
        atexit.register(_kill, pid)


def _kill(pid: int | None) -> None:
    with suppress(OSError):
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
