"""Small tasks, data sets and callbacks. Tests also name them as `_target_`s."""

import ctypes
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from torchbed.engine import Callback, Logger, Task, Trainer
from torchbed.loggers.csv import CSVLogger
from torchbed.tasks.classifier import Classifier
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, UsageError


def rank():
    return int(os.environ.get("RANK", 0))


def trainer(**options):
    return Trainer(**{"accelerator": "cpu", "max_epochs": 2, **options})


def points(size=50, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 4, generator=generator)
    noisy = inputs[:, :3] + 0.5 * torch.randn(size, 3, generator=generator)
    return TensorDataset(inputs, noisy.argmax(1))


def small_net(dropout=0.0, batch_norm=False):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


class Toy(Task):
    def __init__(self, optimizers=None, **net):
        super().__init__()
        self.net = small_net(**net)
        self.optimizers = optimizers or (lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9))
        self.seen = []

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        if self.training and not torch.compiler.is_compiling():
            self.seen.append(batch)
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizers(self.net)


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __init__(self, size=50, seed=0):
        self.points, self.loaded = points(size, seed), []

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        self.loaded.append(index)
        inputs, label = self.points[index]
        return inputs + 0.1 * (torch.randn(4) + float(np.random.randn()) + random.random()), label


class Stream(IterableDataset):
    def __init__(self, dataset, indices=None):
        self.dataset, self.indices = dataset, range(len(dataset)) if indices is None else indices

    def __iter__(self):
        return (self.dataset[index] for index in self.indices)


class Rows(Logger):
    def __init__(self):
        self.rows, self.images = [], []

    def log_scalars(self, scalars, step, epoch):
        self.rows.append({"step": step, "epoch": epoch, **scalars})

    def log_image(self, name, image, step):
        self.images.append((name, image))

    def column(self, name):
        return {row["step"]: row[name] for row in self.rows if name in row}


class SignalAt(Callback):
    """Sends this process a real signal after some updates. With None, every rank gets it."""

    def __init__(self, steps, on_rank=0, signum=signal.SIGTERM):
        self.steps, self.on_rank, self.signum = steps, on_rank, signum

    def on_step_end(self, context):
        if context.progress.step in self.steps and self.on_rank in (rank(), None):
            os.kill(os.getpid(), self.signum)


class CountCollectives(Callback):
    """Notes each collective's name and shapes, between the ends of two updates."""

    def __init__(self, first, last):
        self.first, self.last, self.is_counting = first, last, False

    def on_step_end(self, context):
        if context.progress.step == self.first:
            self.profile, self.is_counting = torch.profiler.profile(record_shapes=True), True
            self.profile.start()
        if context.progress.step == self.last:
            self.profile.stop()
            self.is_counting = False
            events = sorted(self.profile.events(), key=lambda each: each.time_range.start)
            # gloo's reduce-scatter calls another collective.
            outermost = [x for x in events if not (x.cpu_parent and "c10d::" in x.cpu_parent.name)]
            self.calls = [(x.name, x.input_shapes) for x in outermost if "c10d::" in x.name]


class Tripwire(Classifier):
    """Acts once as $TRIP says: STAGE:CALL:RANK:ACTION. The config stays that of a normal run."""

    calls = 0

    def setup(self):
        self.trip("setup")
        super().setup()

    def training_step(self, batch):
        self.trip("train")
        return super().training_step(batch)

    def validation_step(self, batch):
        self.trip("val")
        return super().validation_step(batch)

    def test_step(self, batch):
        self.trip("test")
        return super().validation_step(batch)

    def trip(self, stage):
        wanted, call, on_rank, action = os.environ.get("TRIP", ":::").split(":")
        if stage != wanted or rank() != int(on_rank) or Path("tripped").exists():
            return
        self.calls += 1
        if self.calls < int(call):
            return
        Path(".tripped").write_text(str(os.getpid()))
        Path(".tripped").rename("tripped")
        if action == "raise":
            raise ZeroDivisionError("the user's own bug")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "refuse":
            raise UsageError("No space left on device.")
        if action == "block":  # in C, where no handler of Python's runs
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        while not (signals.received if action == "listen" else Path("go").exists()):
            time.sleep(0.01)


class Memory(Callback):
    """Notes this job's and its sweep's memory, and leaks as badly as it can."""

    def on_fit_end(self, context):
        import multiprocessing

        import psutil

        torch.set_default_dtype(torch.float64)
        Memory.leak = [*getattr(Memory, "leak", []), torch.ones(4_000_000)]
        pids = (os.getpid(), multiprocessing.parent_process().pid)
        with open("memory", "a") as file:
            print(sum(psutil.Process(pid).memory_info().rss for pid in pids), file=file)


class Environment(Callback):
    """Notes what the job was given, and waits until a second job runs too."""

    def on_fit_start(self, context):
        Path(f"gpu-{os.environ['CUDA_VISIBLE_DEVICES']}").write_text(str(torch.get_num_threads()))
        deadline = time.monotonic() + 60
        while len(list(Path().glob("gpu-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)


TEXT = "0.5 *not bold* <b>naïve</b>\nsecond line"


class Reporter(Callback):
    def on_evaluate(self, context):
        from matplotlib import pyplot

        context.log("sample", TEXT)
        context.log("plot", pyplot.figure(figsize=(2, 1), dpi=10, facecolor="#ff8000"))


# A run that logs numbers, images, a figure and a text.
GAN = ("experiment=gan", "trainer.check_val_every_n_epoch=1", "hydra.run.dir=run")
GAN += ("+callbacks.report._target_=parts.Reporter", "trusted_targets=[torchbed,torch.optim,parts]")


def broken_net():
    raise ValueError("the user's own bug")


def hub_net(trust_remote_code=False):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def huge_net():
    return nn.Linear(10**7, 10**7)


def fit_with_stops(folder, make, stops=(), **options):
    """Fits what `make` returns (task, data, callbacks), anew after a signal at each stop."""
    for stop in [*stops, 0]:
        task, data, callbacks = make()
        resume = folder if (folder / "checkpoints").exists() else None
        with suppress(Interrupted):
            result = trainer(**{"log_every_n_steps": 1, **options}).fit(
                task,
                data,
                callbacks=[*callbacks, SignalAt([stop])],
                loggers=[CSVLogger()],
                folder=folder,
                seed=0,
                ckpt_path=resume,
            )
    return task, result
