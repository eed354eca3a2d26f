import time

import torch

from torchbed.engine import Callback, Context


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(Callback):
    """The seconds from the first epoch's start to the last one's end."""

    start = 0.0

    def __init__(self, prints: bool = False) -> None:
        self.prints = prints

    def on_epoch_start(self, context: Context) -> None:
        self.start = self.start or now()

    def on_epoch_end(self, context: Context) -> None:
        self.seconds = now() - self.start

    def on_fit_end(self, context: Context) -> None:
        if self.prints and context.is_main:
            print("seconds", self.seconds)


def seconds_in(output: str) -> list[float]:
    return [float(line.split()[1]) for line in output.splitlines() if line.startswith("seconds")]
