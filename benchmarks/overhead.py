"""What the trainer adds to a small step, measured finely enough to tell 3% apart.

A bare loop runs before and after each epoch of one fit, so the machine's drift cancels. The same
turns are then counted in instructions, which don't depend on the machine's load.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path

from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.clock import now
from benchmarks.measure import ROOT, spread
from benchmarks.steps import Batches, Plain, adam, classifier, fit, small_batches, small_net
from torchbed.engine import Callback, Context, Data, Task
from torchbed.utils.text import format_table

MakeTask = Callable[[nn.Module], Task]
STEPS = 500  # of an epoch, and of each turn of the bare loop
SIDES = {"the same step": Plain, "Classifier": classifier}


class Turns(Callback):
    """Calls `mark` four times an epoch: around a bare loop, the epoch, and a bare loop."""

    def __init__(self, batches: Batches, mark: Callable[[], object]) -> None:
        self.batches, self.mark = batches, mark
        self.net = small_net().to(batches[0][0].device)
        self.optimizer = adam(self.net.parameters())

    def on_epoch_start(self, context: Context) -> None:
        net, optimizer = self.net, self.optimizer
        self.mark()
        for inputs, labels in self.batches:
            optimizer.zero_grad()
            cross_entropy(net(inputs), labels).backward()
            optimizer.step()
        self.mark()

    on_epoch_end = on_epoch_start


def take_turns(
    task: MakeTask, epochs: int, mark: Callable[[], object], device: str = "cpu"
) -> None:
    batches = small_batches(STEPS, device)
    fit(task(small_net()), Data(batches), Turns(batches, mark), max_epochs=epochs)


def ratios(costs: list[float]) -> list[float]:
    """From the cost between each mark and the next."""
    turns = [costs[start : start + 3] for start in range(0, len(costs), 4)]
    return [2 * ours / (before + after) for before, ours, after in turns]


def by_time(task: MakeTask, options: Namespace) -> str:
    marks: list[float] = []  # those of the first epoch warm up
    take_turns(task, 30 * options.rounds + 1, lambda: marks.append(now()), options.device)
    return spread(ratios([later - earlier for earlier, later in pairwise(marks[4:])]), digits=3)


def by_instructions() -> list[str]:
    """Callgrind writes a count each time that `os.getloadavg` is called."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--dump-before=getloadavg"]
        command += [f"--callgrind-out-file={folder}/%p", sys.executable, "-m", __name__]
        env = {**os.environ, "PYTHONHASHSEED": "0"}
        subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True)
        dumps = sorted(Path(folder).glob("*.*"), key=lambda path: int(path.suffix[1:]))
        counts = [float(re.findall(r"^summary: (\d+)", x.read_text(), re.M)[0]) for x in dumps]
    return [f"{ratio:.3f}" for ratio in ratios(counts[1:])]


def overhead(options: Namespace) -> None:
    """MLP 64-64-10, batch 32, fused Adam, against a bare loop. Counting needs valgrind."""
    times = [by_time(task, options) for task in SIDES.values()]
    can_count = options.device == "cpu" and shutil.which("valgrind")
    counts = by_instructions() if can_count else ["-"] * len(SIDES)
    rows = zip(SIDES, times, counts, strict=True)
    print(format_table([("", "time (quartiles)", "instructions"), *rows]), flush=True)


def _counted_turns(task: MakeTask) -> None:
    """Under callgrind, which is slow while it counts: it starts after the first epoch."""
    marks = count(1)

    def mark() -> None:
        if (number := next(marks)) > 4:
            os.getloadavg()
        if number in (4, 8):
            switch = f"--instr={'on' if number == 4 else 'off'}"
            subprocess.run(["callgrind_control", switch, str(os.getpid())], check=True)

    take_turns(task, 2, mark)


if __name__ == "__main__":
    for kind in SIDES.values():
        _counted_turns(kind)
