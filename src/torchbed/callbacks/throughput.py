import sys
import time
from typing import Annotated

import torch

from torchbed.engine import Callback, Context, Role


class Throughput(Callback):
    """Logs the speed since the last logging step, and the main rank's peak memory.

    The speed is that of all ranks together, without the time for validating and saving.
    """

    def __init__(self, unit: Annotated[str, Role.NEUTRAL] = "samples") -> None:
        self.unit = unit
        self._clock = 0.0

    def on_fit_start(self, context: Context) -> None:
        self._device = next(context.task.parameters(), torch.empty(0)).device
        self._count, self._seconds = self._count_so_far(context), 0.0
        self._restart_clock(context)

    def on_step_end(self, context: Context) -> None:
        now = time.perf_counter()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        if context.logging:  # the host has just waited for the device, so the clock is right
            count = self._count_so_far(context)
            if count:  # Batches whose size the trainer can't tell aren't counted.
                context.log(f"speed/{self.unit}_per_second", (count - self._count) / self._seconds)
            self._count, self._seconds = count, 0.0
            for name, size in _peak_bytes(self._device).items():
                context.log(f"memory/{name}_peak_mb", size / 1e6)

    def _restart_clock(self, context: Context) -> None:
        self._clock = time.perf_counter()

    on_epoch_start = on_validation_end = on_save = _restart_clock

    def _count_so_far(self, context: Context) -> float:
        progress = context.progress
        return progress.samples if self.unit == "samples" else progress.loss_weight


def _peak_bytes(device: torch.device) -> dict[str, int]:
    peaks = {}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if device.type == "cuda":
        peaks["gpu"] = torch.cuda.max_memory_allocated(device)
    return peaks
