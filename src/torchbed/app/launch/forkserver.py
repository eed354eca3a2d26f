"""The server from which ranks are forked. It does the slow imports once for all jobs."""

import atexit
import logging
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

log = logging.getLogger(__name__)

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
    return multiprocessing.get_context("forkserver" if _start_server() else "spawn")


@cache
def _start_server() -> bool:
    """False if its processes can't use CUDA, since a module has touched that on import."""
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload([_PRELOAD])
    resource_tracker.ensure_running()  # it unblocks signals, so it must start before the block
    with signals.shielded():
        forkserver.ensure_running()
    # Left alone they would outlive us, the server by as long as it takes to unload torch.
    private: Any = (forkserver, resource_tracker)
    server = private[0]._forkserver._forkserver_pid
    atexit.register(_kill, private[1]._resource_tracker._pid)
    probe = multiprocessing.get_context("forkserver").Process(target=_exit_if_cuda_is_lost)
    probe.start()
    probe.join()
    if probe.exitcode:
        log.warning(
            "A module touches CUDA on import, so each process imports it anew: that is slower."
        )
        _kill(server)
    else:
        atexit.register(_kill, server)
    return not probe.exitcode


def _exit_if_cuda_is_lost() -> None:
    import torch

    sys.exit(torch.cuda._is_in_bad_fork())  # the public way is to start CUDA, which takes seconds


def _kill(pid: int | None) -> None:
    with suppress(OSError):
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
