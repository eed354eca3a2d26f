"""The GPT recipe: its step, and the memory that building it takes."""

import tempfile
from argparse import Namespace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from benchmarks.clock import Clock, now
from benchmarks.measure import compare
from benchmarks.memory import RUN, returning_memory, usage
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.progress_bar import ProgressBar
from torchbed.callbacks.throughput import Throughput
from torchbed.engine import Trainer
from torchbed.extras.gpt.net import GPT
from torchbed.extras.gpt.task import CausalLM
from torchbed.extras.text.data import Text
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger
from torchbed.tasks.schedulers import WarmupStableDecay

STEPS = 10  # short turns, since the machine's speed drifts

adamw = partial(torch.optim.AdamW, lr=3e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
network = partial(GPT, token_shift=True)
text = partial(Text, sequence_length=64, batch_size=12, val_fraction=0, test_fraction=0)


def bare(device: str) -> float:
    """On batches that are ready, at a constant rate."""
    data = text()
    net = network(data.setup(None)["vocabulary_size"]).to(device)
    indices = torch.randperm(len(data.train))[: STEPS * 12].view(STEPS, 12)
    batches = [[x.to(device) for x in data.train.load_batch(each, each)] for each in indices]
    optimizer, start = adamw(net.parameters()), now()
    for tokens, targets in batches:
        optimizer.zero_grad()
        cross_entropy(net(tokens).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    return (now() - start) / STEPS


def ours(device: str) -> float:
    """With the callbacks and loggers of `experiment=gpt`, and five times its logging."""
    clock, accelerator = Clock(), {"cuda": "gpu"}.get(device, device)
    callbacks = [ModelCheckpoint(), ProgressBar(), LearningRate(), Throughput("tokens"), clock]
    options: Any = {"accelerator": accelerator, "gradient_clip_val": 1.0, "max_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        Trainer(limit_train_batches=STEPS, log_every_n_steps=STEPS, **options).fit(
            CausalLM(network, optimizer=adamw, scheduler=WarmupStableDecay),
            text(),
            callbacks=callbacks,
            loggers=[CSVLogger(), TensorBoardLogger()],
            folder=folder,
        )
    return clock.seconds / STEPS


def gpt(options: Namespace) -> None:
    """The network of experiment=gpt, on 12 sequences of 64 characters."""
    sides = {"bare loop": partial(bare, options.device), "torchbed": partial(ours, options.device)}
    compare(sides, 12 * options.rounds, "ms")


def building(options: Namespace) -> None:
    """A rank's peak before the first step, with a GPT of 100M parameters sharded over 4 ranks."""
    command = "train.py", "experiment=gpt", *RUN, "trainer=fsdp_sim", "trainer.devices=4"
    short = "trainer.max_steps=1", "data.sequence_length=8", "model.max_new_tokens=0"
    with torch.device("meta"):
        weights = sum(x.nbytes for x in network(100, width=720, num_layers=16).parameters())
    with tempfile.TemporaryDirectory() as root, returning_memory():

        def peak(name: str, *more: str) -> int:
            return usage(*command, *short, f"hydra.run.dir={root}/{name}", *more).until_training

        tiny, large = peak("tiny"), ("model.net.width=720", "model.net.num_layers=16")
        for name, more in {
            "usual": (),
            "meta": ("model.meta_init=true",),
            "pretrained": ("model.meta_init=true", f"weights_path={root}/usual"),
        }.items():
            ratio = (peak(name, *large, *more) - tiny) / weights
            print(f"{name}: {ratio:.2f} times the weights of {weights / 1e6:.0f} MB", flush=True)
