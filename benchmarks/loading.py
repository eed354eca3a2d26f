"""Training on a user's own `Dataset`, against a plain loop over a `DataLoader`."""

from argparse import Namespace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.clock import Clock, now
from benchmarks.measure import compare
from benchmarks.steps import Plain, adam, fit, lightning, small_net
from torchbed.engine import Data

BATCH = 64


class Rows(Dataset[Any]):
    def __init__(self, size: int) -> None:
        self.inputs, self.labels = torch.randn(size, 64), torch.randint(10, (size,))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


class Augmented(Rows):
    """Flips and shifts each row as an image of 8 by 8 pixels, and adds noise."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.inputs[index].view(8, 8)
        image = image.flip(1) if torch.rand(()) < 0.5 else image
        image = image.roll(torch.randint(-1, 2, (2,)).tolist(), (0, 1))
        return image.flatten() + 0.1 * torch.randn(64), self.labels[index]


def of_hugging_face(rows: Rows) -> Any:
    import datasets

    columns = {"x": rows.inputs.numpy(), "label": rows.labels.numpy()}
    return datasets.Dataset.from_dict(columns).with_format("torch")


def make_loader(dataset: Any, workers: int, device: str) -> DataLoader[Any]:
    options: Any = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(dataset, BATCH, shuffle=True, pin_memory=device == "cuda", **options)


def plain(dataset: Any, epochs: int, workers: int, device: str) -> float:
    net, loader = small_net().to(device), make_loader(dataset, workers, device)
    optimizer, start = adam(net.parameters()), now()
    for _ in range(epochs):
        for batch in loader:
            inputs, labels = batch.values() if isinstance(batch, dict) else batch
            if device != "cpu":
                inputs, labels = (x.to(device, non_blocking=True) for x in (inputs, labels))
            optimizer.zero_grad()
            cross_entropy(net(inputs), labels).backward()
            optimizer.step()
    return now() - start


def ours(dataset: Any, epochs: int, workers: int, device: str) -> float:
    data = Data(dataset, batch_size=BATCH, num_workers=workers)
    fit(Plain(small_net().to(device)), data, clock := Clock(), max_epochs=epochs)
    return clock.seconds


def in_lightning(dataset: Any, epochs: int, workers: int, device: str) -> float:
    return lightning(small_net().to(device), make_loader(dataset, workers, device), True, epochs)


def _compare(dataset: Any, epochs: int, workers: int, options: Namespace) -> None:
    sides = {"plain loop": plain, "torchbed": ours, "Lightning": in_lightning}
    timed = {n: partial(x, dataset, epochs, workers, options.device) for n, x in sides.items()}
    compare(timed, 3 * options.rounds)


def epoch(options: Namespace) -> None:
    """One shuffled epoch of 500 batches without workers: MLP 64-64-10, batch 64, fused Adam."""
    rows = Rows(500 * BATCH)
    for name, dataset in (
        ("A Dataset of tensors", rows),
        ("A TensorDataset", TensorDataset(rows.inputs, rows.labels)),
        ("A Hugging Face Dataset", of_hugging_face(rows)),
    ):
        print(name)
        _compare(dataset, 1, 0, options)


def workers(options: Namespace) -> None:
    """20 epochs of 50 augmented batches, with two workers that persist, on the same network."""
    _compare(Augmented(50 * BATCH), 20, 2, options)
