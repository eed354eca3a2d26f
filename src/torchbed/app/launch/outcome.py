"""How a job ended, in a form that can be sent between processes."""

import logging
import os
import sys
import traceback
from dataclasses import dataclass, field
from typing import Any

from torchbed.utils.errors import Diverged, Interrupted, UsageError

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "Halve data.batch_size and double trainer.accumulate_grad_batches: "
    "the updates stay the same, BatchNorm aside."
)


@dataclass
class Outcome:
    status: str  # finished, interrupted or failed
    result: dict[str, Any] = field(default_factory=dict)  # entries for result.json
    signum: int = 0
    error: str = ""
    traceback: str = ""
    is_mistake: bool = False  # the config or the input was at fault

    @property
    def exit_code(self) -> int:
        return 128 + self.signum if self.signum else int(self.status != "finished")

    def report(self) -> None:
        if self.error and self.traceback:
            log.error("The run failed.\n%s", self.traceback.rstrip())
        elif self.error:
            log.error("%s", self.error)


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Interrupted):
        return Outcome("interrupted", signum=error.signum)
    full = "".join(traceback.format_exception(error))
    if isinstance(error, UsageError):
        outcome = Outcome("failed", error=str(error), is_mistake=True)
    elif isinstance(error, Diverged):
        advice = "Lower model.optimizer.lr, or set trainer.gradient_clip_val."
        outcome = Outcome("failed", error=f"{error} {advice}")
    elif _is_out_of_memory(error):
        reason = str(error).partition("\n")[0][:300]
        outcome = Outcome("failed", error=f"Out of memory. {MEMORY_ADVICE}\n{reason}")
    else:
        last_line = traceback.format_exception_only(error)[-1].strip()
        outcome = Outcome("failed", error=last_line, traceback=full)
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        outcome.traceback = full
    return outcome


def _is_out_of_memory(error: BaseException) -> bool:
    on_gpu = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, MemoryError | on_gpu):
        return True
    # torch's allocators for the CPU and MPS raise a plain RuntimeError.
    phrases = ("can't allocate", "out of memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
