"""A set of a billion samples against a small one, each run in a process of its own."""

import resource
import sys
import time
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import Dataset

from benchmarks.measure import compare, run_python
from torchbed.data.custom import Custom
from torchbed.engine import Trainer
from torchbed.tasks.classifier import Classifier


class Generated(Dataset[tuple[Tensor, int]]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.full((8,), index / self.size), index % 10


def fit(samples: int) -> float:
    start = time.perf_counter()
    trainer = Trainer(max_epochs=None, max_steps=100, limit_val_batches=10, accelerator="cpu")
    trainer.fit(Classifier(torch.nn.Linear(8, 10)), Custom(Generated(samples)))
    return time.perf_counter() - start


def large(options: Namespace) -> None:
    """Holding out a tenth, shuffling, 100 updates and a short validation, on free samples."""
    sizes, peaks = {"10,000 samples": 10**4, "a billion": 10**9}, {}

    def side(name: str) -> float:
        seconds, peaks[name] = run_python("-m", "benchmarks.large", sizes[name])[1].split()
        return float(seconds)

    compare({name: partial(side, name) for name in sizes}, options.rounds)
    small, billion = (int(peaks[name]) for name in sizes)
    print(f"peak memory: {billion / small:.3f}, or {(billion - small) / 1000:.1f} MB more")


if __name__ == "__main__":
    fit(100)  # pays for the imports
    print(fit(int(sys.argv[1])), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
