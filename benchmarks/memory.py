"""Peak memory around checkpoints, and under FSDP. Each figure comes from whole commands."""

import os
import tempfile
import threading
import time
from argparse import Namespace
from typing import Any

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


class Peak(Callback):
    """Prints each rank's peak in bytes: in all, and above what it held when the training ended."""

    before, after = 0, 0

    def on_fit_end(self, context: Context) -> None:
        self.before = self.after = psutil.Process().memory_info().rss
        threading.Thread(target=self._watch, daemon=True).start()
        self._hook = context.task.register_load_state_dict_pre_hook(self._note_shared)

    def on_evaluate(self, context: Context) -> None:
        if context.stage == "test":
            with open("/proc/self/status") as file:
                peak = next(int(line.split()[1]) for line in file if line.startswith("VmHWM"))
            os.write(1, f"\npeak {1024 * peak} {self.after - self.before}\n".encode())

    def _note_shared(self, *_: Any) -> None:
        self.after = max(self.after, psutil.Process().memory_info().rss)

    def _watch(self) -> None:
        while True:
            self._note_shared()
            time.sleep(0.005)


def peaks(*arguments: object) -> tuple[int, int]:
    """The highest of all ranks' two figures."""
    rows = [x.split()[1:] for x in run_python(*arguments)[1].splitlines() if x.startswith("peak ")]
    return max(int(total) for total, _ in rows), max(int(added) for _, added in rows)


def train(folder: str, sizes: list[int], *options: str, epochs: int = 1) -> tuple[int, int]:
    net = f"model.net.hidden_sizes={sizes}".replace(" ", "")
    where = f"hydra.run.dir={folder}", f"trainer.max_epochs={epochs}"
    return peaks("train.py", *RUN, net, *where, *options)


def checkpoints(options: Namespace) -> None:
    """With 198 MB of weights and Adam."""
    with tempfile.TemporaryDirectory() as root:
        train(f"{root}/tiny", [8])
        tiny = peaks("eval.py", f"ckpt_path={root}/tiny", TRUSTED, f"hydra.run.dir={root}/a")[0]
        for name in ("cpu", "ddp_sim", "fsdp_sim"):
            run = f"{root}/{name}"
            fresh = train(run, HIDDEN_SIZES, f"trainer={name}")[0]
            continued = train(run, HIDDEN_SIZES, f"trainer={name}", epochs=2)[0]
            where = f"hydra.run.dir={run}-scored", "trainer.devices=1"
            scored = peaks("eval.py", f"ckpt_path={run}", TRUSTED, *where)[0]
            print(
                f"trainer={name}: continued / fresh {continued / fresh:.2f}; eval.py above a tiny "
                f"run: {(scored - tiny) / WEIGHTS:.2f} times the weights",
                flush=True,
            )
        for name, ranks in (("ddp_sim", 2), ("ddp_sim", 4), ("fsdp_sim", 2)):
            spread = f"trainer={name}", f"trainer.devices={ranks}"
            added = train(f"{root}/{name}-{ranks}", HIDDEN_SIZES, *spread)[1]
            print(
                f"trainer={name} on {ranks} ranks: getting and scoring the best weights adds "
                f"{added / WEIGHTS:.2f} times the weights",
                flush=True,
            )


def sharded(options: Namespace) -> None:
    """A rank's peak with 100M parameters on 4 ranks: training, saving, continuing and scoring."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "1048576"  # or glibc keeps freed buffers
    totals, above = {}, {}
    with tempfile.TemporaryDirectory() as root:
        for name in ("ddp_sim", "fsdp_sim"):
            spread = f"trainer={name}", "trainer.devices=4"
            tiny = train(f"{root}/tiny-{name}", [8, 8], *spread)[0]
            starts = [
                train(f"{root}/{name}", HUNDRED_MILLION, *spread, epochs=x)[0] for x in (1, 2)
            ]
            totals[name], above[name] = max(starts), max(starts) - tiny
            print(
                f"trainer={name}: {[round((x - tiny) / 1e6) for x in starts]} MB above a tiny run"
            )
    del os.environ["MALLOC_MMAP_THRESHOLD_"]
    ratios = [each["fsdp_sim"] / each["ddp_sim"] for each in (above, totals)]
    print(f"FSDP / DDP: {ratios[0]:.2f}, and {ratios[1]:.2f} with the imports' memory")
