"""Ten times the work, each run in a process of its own."""

import resource
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial

import torch
from torch.utils.data import TensorDataset

from benchmarks.measure import compare, run_python
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Data, Trainer
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger
from torchbed.tasks.classifier import Classifier


def fit(samples: int, epochs: int) -> float:
    train, val = (
        TensorDataset(torch.randn(count, 64), torch.randint(10, (count,)))
        for count in (samples, samples // 10)
    )
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Trainer(max_epochs=epochs, accelerator="cpu").fit(
            Classifier(torch.nn.Linear(64, 10)),
            Data(train, val, batch_size=8),
            callbacks=[ModelCheckpoint()],
            loggers=[CSVLogger(), TensorBoardLogger()],
            folder=folder,
        )
    return time.perf_counter() - start


def scaling(options: Namespace) -> None:
    """A linear model on a Dataset of 16,000 samples, batch 8, against ten times as much."""
    sizes = {"base": (16_000, 1), "10x samples": (160_000, 1), "10x steps": (16_000, 10)}
    peaks = {}

    def side(name: str) -> float:
        seconds, peaks[name] = run_python("-m", "benchmarks.scaling", *sizes[name])[1].split()
        return float(seconds)

    compare({name: partial(side, name) for name in sizes}, options.rounds)
    print(f"peak memory, 10x steps: {int(peaks['10x steps']) / int(peaks['base']):.3f}")


if __name__ == "__main__":
    fit(100, 1)  # pays for the imports
    print(fit(*map(int, sys.argv[1:])), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
