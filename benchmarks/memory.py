"""Peak memory around checkpoints, and under FSDP. Each figure comes from whole commands."""

import os
import shutil
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil

from benchmarks.measure import run_python
from benchmarks.saving import HIDDEN_SIZES
from torchbed.engine import Callback, Context

WEIGHTS = 198e6
HUNDRED_MILLION = [2037] * 25
TRUSTED = "trusted_targets=[torchbed,torch.optim,benchmarks]"
RUN = (
    *("seed=0", "logger=csv", "~callbacks.provenance", "trainer.accelerator=cpu", TRUSTED),
    *("trainer.limit_train_batches=3", "trainer.limit_val_batches=1", "data.batch_size=16"),
    *("trainer.limit_test_batches=1", "+callbacks.peak._target_=benchmarks.memory.Peak"),
)


class Usage(NamedTuple):
    """In bytes."""

    peak: int
    until_training: int  # the peak before the first step
    after_training: int  # the peak above what was held when the training ended
    read: int  # from files, not counting those that are mapped


def high_water_mark() -> int:
    with open("/proc/self/status") as file:
        return 1024 * next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))


class Peak(Callback):
    """Prints each rank's `Usage`."""

    start, before, after = 0, 0, 0

    def on_fit_start(self, context: Context) -> None:
        self.start = high_water_mark()

    def on_fit_end(self, context: Context) -> None:
        self.before = self.after = psutil.Process().memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()
        self._hook = context.task.register_load_state_dict_pre_hook(self._note_shared)

    def on_evaluate(self, context: Context) -> None:
        if context.stage == "test":
            read = psutil.Process().io_counters().read_chars
            usage = high_water_mark(), self.start, self.after - self.before, read
            os.write(1, f"\npeak {' '.join(map(str, usage))}\n".encode())

    def _note_shared(self, *_: Any) -> None:
        self.after = max(self.after, psutil.Process().memory_info().rss)

    def _watch(self) -> None:
        while True:
            self._note_shared()
            time.sleep(0.005)


@contextmanager
def returning_memory() -> Iterator[None]:
    """In the processes started meanwhile. Else glibc keeps freed buffers, and they count."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "1048576"
    try:
        yield
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]


def usage(*arguments: object) -> Usage:
    """Each figure's highest among the ranks."""
    rows = [x.split()[1:] for x in run_python(*arguments)[1].splitlines() if x.startswith("peak ")]
    return Usage(*(max(map(int, column)) for column in zip(*rows, strict=True)))


def train(folder: str, sizes: list[int], *options: str, epochs: int = 1) -> Usage:
    net = f"model.net.hidden_sizes={sizes}".replace(" ", "")
    where = f"hydra.run.dir={folder}", f"trainer.max_epochs={epochs}"
    return usage("train.py", *RUN, net, *where, *options)


def checkpoints(options: Namespace) -> None:
    """With 198 MB of weights and Adam."""
    with tempfile.TemporaryDirectory() as root:
        train(f"{root}/tiny", [8])
        tiny = usage("eval.py", f"ckpt_path={root}/tiny", TRUSTED, f"hydra.run.dir={root}/a")
        for name in ("cpu", "ddp_sim", "fsdp_sim"):
            run = f"{root}/{name}"
            fresh = train(run, HIDDEN_SIZES, f"trainer={name}").peak
            continued = train(run, HIDDEN_SIZES, f"trainer={name}", epochs=2).peak
            where = f"hydra.run.dir={run}-scored", "trainer.devices=1"
            scored = usage("eval.py", f"ckpt_path={run}", TRUSTED, *where)
            print(
                f"trainer={name}: continued / fresh {continued / fresh:.2f}; eval.py above a tiny "
                f"run: {(scored.peak - tiny.peak) / WEIGHTS:.2f} times the weights, and it reads "
                f"{(scored.read - tiny.read) / (3 * WEIGHTS):.2f} times the checkpoint",
                flush=True,
            )
        for name, ranks in (("ddp_sim", 2), ("ddp_sim", 4), ("fsdp_sim", 2)):
            spread = f"trainer={name}", f"trainer.devices={ranks}"
            added = train(f"{root}/{name}-{ranks}", HIDDEN_SIZES, *spread).after_training
            print(
                f"trainer={name} on {ranks} ranks: getting and scoring the best weights adds "
                f"{added / WEIGHTS:.2f} times the weights",
                flush=True,
            )


def sharded(options: Namespace) -> None:
    """A rank's peak with 100M parameters on 4 ranks: training, saving, continuing and scoring."""
    with tempfile.TemporaryDirectory() as root, returning_memory():
        for precision in ("32", "bf16-mixed"):
            totals, above = {}, {}
            for name in ("ddp_sim", "fsdp_sim"):
                run = f"{root}/{name}-{precision}"
                spread = f"trainer={name}", "trainer.devices=4", f"trainer.precision={precision}"
                tiny = train(f"{run}-tiny", [8, 8], *spread).peak
                totals[name] = max(
                    train(run, HUNDRED_MILLION, *spread, epochs=x).peak for x in (1, 2)
                )
                above[name] = totals[name] - tiny
                shutil.rmtree(run)
            ratios = [each["fsdp_sim"] / each["ddp_sim"] for each in (above, totals)]
            print(
                f"precision={precision}: {above['fsdp_sim'] / 1e6:.0f} MB above a tiny run under "
                f"FSDP, and {above['ddp_sim'] / 1e6:.0f} under DDP: {ratios[0]:.2f}, and "
                f"{ratios[1]:.2f} with the imports' memory",
                flush=True,
            )
