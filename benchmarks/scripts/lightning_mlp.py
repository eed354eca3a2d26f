"""The same work in Lightning, with torchvision's per-sample transforms."""

from typing import Any

import lightning as pl
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, random_split
from torchvision import datasets, transforms

from benchmarks.scripts.tuned_mlp import make_net


class Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_net()

    def training_step(self, batch: Any) -> Tensor:
        loss = cross_entropy(self.net(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("acc", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    test_step = validation_step

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), fused=True)


def main(data_dir: str, device: str, folder: str) -> None:
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.286], [0.353])])
    whole, test = (datasets.FashionMNIST(data_dir, each, transform) for each in (True, False))
    train, val = random_split(whole, [54_000, 6_000])
    trainer = pl.Trainer(max_epochs=5, accelerator=device, devices=1, default_root_dir=folder)
    trainer.fit(Module(), DataLoader(train, 128, shuffle=True), DataLoader(val, 128))
    trainer.test(dataloaders=DataLoader(test, 128), ckpt_path="best")
