"""How long the loop stands still for a save, with and without `trainer.save_in_background`."""

import statistics
import tempfile
import time
from argparse import Namespace
from functools import partial
from typing import Any

from benchmarks.measure import compare
from torchbed.data.digits import Digits
from torchbed.engine import Callback, Context, Trainer
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier

HIDDEN_SIZES = [2028] * 13  # 198 MB of weights


class Stamping(Classifier):
    began = 0.0

    def training_step(self, batch: Any) -> Any:
        self.began = time.perf_counter()
        return super().training_step(batch)


class Saving(Callback):
    """Asks for a save once the last has ended, and times the gap before the next step."""

    def __init__(self, count: int) -> None:
        self.count, self.asked, self.is_saving = count, 0.0, False
        self.stalls: list[float] = []

    def on_step_end(self, context: Context) -> None:
        assert isinstance(context.task, Stamping)
        if self.asked:
            self.stalls.append(context.task.began - self.asked)
        self.asked = 0.0
        if len(self.stalls) == self.count:
            context.request_stop()
        elif not self.is_saving:
            context.request_save()
            self.is_saving, self.asked = True, time.perf_counter()

    def on_save(self, context: Context) -> None:
        self.is_saving = False


def stall(options: Namespace) -> None:
    """The gap between two steps with a save between them: 198 MB of weights, and Adam."""
    firsts: list[float] = []

    def side(in_background: bool) -> float:
        accelerator: Any = "gpu" if options.device == "cuda" else "cpu"
        trainer = Trainer(
            accelerator=accelerator, limit_val_batches=0, save_in_background=in_background
        )
        task, saving = Stamping(partial(MLP, hidden_sizes=HIDDEN_SIZES)), Saving(3)
        with tempfile.TemporaryDirectory() as folder:
            trainer.fit(task, Digits(batch_size=4), callbacks=[saving], folder=folder, test=False)
        if in_background:
            firsts.append(saving.stalls[0])
        return statistics.mean(saving.stalls[1:])

    compare({"plain": partial(side, False), "background": partial(side, True)}, options.rounds)
    print(f"the first in the background, which gets its memory: {statistics.median(firsts):.3g} s")
