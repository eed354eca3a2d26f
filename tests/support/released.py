"""What the stored runs in fixtures/ were made with."""

import io
import json
import subprocess
import tarfile
from collections import Counter

import pytest
import torch
from harness import ROOT
from torch import nn
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    ExponentialLR,
    MultiStepLR,
    SequentialLR,
)
from torch.utils.data import TensorDataset

from torchbed.engine import Callback, Data, Trainer
from torchbed.tasks.classifier import Classifier

SMALL = ("model.net.hidden_sizes=[8]", "trainer=cpu", "~callbacks.provenance")
STOPPED = (
    *(*SMALL, "seed=0", "trainer.max_epochs=3", "model/scheduler=cosine", "model.net.dropout=0.1"),
    *("model.optimizer.lr=0.02", "data.crop_padding=1", "hydra.run.dir=stopped"),
)
SWEEP = (*SMALL, "-m", "logger=csv", "trainer.max_epochs=2")
GRID = (*SWEEP, "model.optimizer.lr=0.02", "seed=0,1", "hydra.sweep.dir=grid")
SEARCH = (*SWEEP, "hparams_search=optuna", "seed=0", "hydra.sweep.dir=search")

MILESTONES = {
    "plain": lambda o: MultiStepLR(o, [2, 4, 4]),
    "nested": lambda o: ChainedScheduler(
        [SequentialLR(o, [ConstantLR(o), MultiStepLR(o, [1, 3])], [1]), ExponentialLR(o, 0.9)]
    ),
}


class Rates(Callback):
    """Notes each update's rate, and counts the updates in a Counter."""

    def __init__(self):
        self.rates, self.counts = [], Counter()

    def on_step_end(self, context):
        self.rates.append(context.optimizers[0].param_groups[0]["lr"])
        self.counts["updates"] += 1

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def fit_with_milestones(name, folder, epochs):
    """One update per epoch. Continues the folder's run, if it has one."""
    rates = Rates()
    task = Classifier(
        nn.Linear(2, 2), optimizer=lambda p: torch.optim.SGD(p, 1.0), scheduler=MILESTONES[name]
    )
    data = Data(TensorDataset(torch.ones(4, 2), torch.ones(4).long()))
    resume = folder if (folder / "checkpoints").exists() else None
    Trainer(max_epochs=epochs, accelerator="cpu").fit(
        task, data, callbacks=[rates], folder=folder, seed=0, ckpt_path=resume
    )
    return rates


def unpack(archive, folder):
    """Returns its `expected.json`: the command that made it, and what that release then scored."""
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def check_out(commit, folder):
    """Writes a release's code into the folder."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in git's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
