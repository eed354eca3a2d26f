"""How a job ended, in a form that can be sent between processes."""

import errno
import logging
import os
import sys
import traceback
from bdb import BdbQuit
from dataclasses import dataclass, field
from typing import Any

from torchbed.utils.errors import Diverged, FolderGone, Interrupted, Pruned, SystemFault, UsageError

log = logging.getLogger(__name__)

DEBUGGER_ADVICE = (
    "The debugger works on a terminal, for the main rank of one job at a time. debug=default "
    "runs in one process."
)
MEMORY_ADVICE = (
    "Halve data.batch_size and double trainer.accumulate_grad_batches: "
    "the updates stay the same, BatchNorm aside."
)
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EIO, errno.ESTALE)


@dataclass
class Outcome:
    status: str  # finished, pruned, interrupted or failed
    result: dict[str, Any] = field(default_factory=dict)  # entries for result.json
    signum: int = 0
    error: str = ""
    traceback: str = ""
    is_mistake: bool = False  # the config or the input was at fault
    is_system_fault: bool = False  # the machine was, so another try may succeed
    has_folder: bool = True
    is_old: bool = False  # An earlier start had finished the job.

    @property
    def exit_code(self) -> int:
        return 128 + self.signum if self.signum else int(self.status != "finished")

    def entries(self) -> dict[str, Any]:
        """Returns what `result.json` says of it."""
        keys = ("error", "is_mistake", "is_system_fault") if self.error else ()
        return self.result | {key: getattr(self, key) for key in ("status", *keys)}

    def report(self) -> None:
        if self.error and self.traceback:
            log.error("The run failed.\n%s", self.traceback.rstrip(), extra={"verbatim": True})
        elif self.error:
            log.error("%s", self.error)


class JobFailed(Exception):
    """How Hydra learns that a job didn't finish. The job has reported it already."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.error or self.outcome.status


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Pruned):
        return Outcome("pruned", error.entries)
    if isinstance(error, Interrupted):
        return Outcome("interrupted", signum=error.signum)
    full = "".join(traceback.format_exception(error))
    if isinstance(error, SystemFault):
        outcome = Outcome("failed", error=str(error), is_system_fault=True)
        outcome.has_folder = not isinstance(error, FolderGone)
    elif isinstance(error, UsageError):
        outcome = Outcome("failed", error=str(error), is_mistake=True)
    elif isinstance(error, OSError) and error.errno in _DISK_FAULTS and error.filename:
        problem = f"Could not use {error.filename}: {error.strerror}."
        advice = "Fix that, or choose another folder."
        outcome = Outcome("failed", error=f"{problem} {advice}", is_system_fault=True)
    elif isinstance(error, BdbQuit):
        outcome = Outcome("failed", error=f"The debugger was quit. {DEBUGGER_ADVICE}")
    elif isinstance(error, Diverged):
        advice = "Lower model.optimizer.lr, or set trainer.gradient_clip_val."
        outcome = Outcome("failed", error=f"{error} {advice}")
    elif _is_out_of_memory(error):
        reason = str(error).partition("\n")[0][:300]
        outcome = Outcome("failed", error=f"Out of memory. {MEMORY_ADVICE}\n{reason}")
    else:
        last_line = traceback.format_exception_only(error)[-1].strip()
        outcome = Outcome("failed", error=last_line, traceback=full)
        outcome.is_system_fault = _is_system_fault(error)
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        outcome.traceback = full
    return outcome


def _is_system_fault(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in _DISK_FAULTS
    # torch raises a plain RuntimeError for a killed loader worker, and for a lost rank.
    phrases = ("killed by signal: Killed", "exited unexpectedly", "gloo/transport", "No space left")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def _is_out_of_memory(error: BaseException) -> bool:
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, MemoryError | on_gpu):
        return True
    # torch's allocators for the CPU and MPS raise a plain RuntimeError.
    phrases = ("can't allocate", "out of memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
