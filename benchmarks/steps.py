"""Time per step, on ready-made batches, with the same network and optimizer on all sides."""

import logging
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.clock import Clock, now
from benchmarks.measure import compare
from torchbed.callbacks.early_stopping import EarlyStopping
from torchbed.callbacks.learning_rate import LearningRate
from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.callbacks.model_summary import ModelSummary
from torchbed.callbacks.progress_bar import ProgressBar
from torchbed.callbacks.provenance import Provenance
from torchbed.engine import Callback, Data, Task, Trainer
from torchbed.loggers.csv import CSVLogger
from torchbed.loggers.tensorboard import TensorBoardLogger
from torchbed.tasks.classifier import Classifier

Batches = list[tuple[Tensor, Tensor]]

adam = partial(torch.optim.Adam, lr=1e-3, fused=True)


def bare(net: nn.Module, batches: Batches) -> float:
    optimizer, start = adam(net.parameters()), now()
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    return now() - start


def bare_bf16(net: nn.Module, batches: Batches) -> float:
    torch.backends.cudnn.benchmark = True
    optimizer, start = adam(net.parameters()), now()
    for inputs, labels in batches:
        optimizer.zero_grad()
        with torch.autocast(inputs.device.type, torch.bfloat16):
            loss = cross_entropy(net(inputs), labels)
        loss.backward()
        optimizer.step()
    return now() - start


class Plain(Task):
    """Its step is the bare loop's, without the checks of `Classifier`."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: Any) -> Tensor:
        inputs, labels = batch.values() if isinstance(batch, dict) else batch
        return cross_entropy(self.net(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adam(self.parameters())


def classifier(net: nn.Module) -> Task:
    return Classifier(net, optimizer=adam)


def fit(task: Task, data: Data, clock: Callback, **options: Any) -> None:
    """With the default callbacks and loggers."""
    callbacks = [ModelCheckpoint(), EarlyStopping(), ModelSummary(), ProgressBar(), LearningRate()]
    accelerator: Any = "gpu" if next(task.parameters()).is_cuda else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        Trainer(accelerator=accelerator, **options).fit(
            task,
            data,
            callbacks=[*callbacks, Provenance(), clock],
            loggers=[CSVLogger(), TensorBoardLogger()],
            folder=folder,
        )


def ours(net: nn.Module, batches: Batches, precision: Any = 32) -> float:
    fit(Plain(net), Data(batches), clock := Clock(), max_epochs=1, precision=precision)
    return clock.seconds


def ignite(net: nn.Module, batches: Batches) -> float:
    from ignite.engine import create_supervised_trainer

    engine, start = create_supervised_trainer(net, adam(net.parameters()), cross_entropy), now()
    engine.run(batches, max_epochs=1)
    return now() - start


def accelerate(net: nn.Module, batches: Batches) -> float:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=batches[0][0].is_cpu)
    net, optimizer = accelerator.prepare(net, adam(net.parameters()))
    start = now()
    for inputs, labels in batches:
        optimizer.zero_grad()
        accelerator.backward(cross_entropy(net(inputs), labels))
        optimizer.step()
    return now() - start


def lightning(net: nn.Module, batches: Any, logs: bool, epochs: int = 1) -> float:
    import lightning as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.start = net, 0.0

        def on_train_start(self) -> None:
            self.start = now()

        def on_train_epoch_end(self) -> None:
            self.seconds = now() - self.start

        def training_step(self, batch: Any) -> Tensor:
            inputs, labels = batch.values() if isinstance(batch, dict) else batch
            loss = cross_entropy(self.net(inputs), labels)
            if logs:
                self.log("train/loss", loss, on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self) -> Any:
            return adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    module = Module()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        options: Any = {"default_root_dir": folder, **quiet} if logs else {"barebones": True}
        device = next(net.parameters()).device.type
        trainer = pl.Trainer(max_epochs=epochs, accelerator=device, devices=1, **options)
        # Lightning would take a list for several loaders.
        trainer.fit(module, (batch for batch in batches) if isinstance(batches, list) else batches)
    return module.seconds


def _per_step(side: Callable[..., float], net: Callable[[], nn.Module], batches: Batches) -> Any:
    return lambda: side(net().to(batches[0][0].device), batches) / len(batches)


def small_net() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def small_batches(count: int, device: str) -> Batches:
    inputs, labels = torch.randn(count, 32, 64), torch.randint(10, (count, 32))
    return list(zip(inputs.to(device), labels.to(device), strict=True))


def peers(options: Namespace) -> None:
    """MLP 64-64-10, batch 32, fused Adam, in other trainers."""
    batches = small_batches(2000, options.device)
    sides = {
        "bare loop": bare,
        "torchbed, loss logged": ours,
        "Ignite": ignite,
        "Accelerate": accelerate,
        "Lightning, bare-bones": partial(lightning, logs=False),
        "Lightning, loss logged": partial(lightning, logs=True),
    }
    timed = {name: _per_step(side, small_net, batches) for name, side in sides.items()}
    compare(timed, 3 * options.rounds, "us")


def resnet(options: Namespace) -> None:
    """ResNet-18 on 32x32 images in bf16, channels-last."""
    from torchbed.extras.torchvision.resnet import resnet18

    count, size = (200, 512) if options.device == "cuda" else (3, 8)
    inputs = torch.randn(size, 3, 32, 32, device=options.device).to(
        memory_format=torch.channels_last
    )
    batches = [(inputs, torch.randint(10, (size,), device=options.device))] * count
    net = partial(resnet18, (3, 32, 32), 10)
    sides = {"tuned loop": bare_bf16, "torchbed": partial(ours, precision="bf16-mixed")}
    compare({n: _per_step(side, net, batches) for n, side in sides.items()}, options.rounds, "ms")
