"""Fashion-MNIST by hand: tensors in memory, fused Adam, no logs and no checkpoints."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def load(data_dir: str, split: str, device: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, offset: int) -> Tensor:
        path = Path(data_dir, f"FashionMNIST/raw/{split}-{kind}-ubyte")
        packed = path.with_suffix(".gz")
        raw = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=offset).to(device)

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float()
    return images.div_(255).sub_(0.286).div_(0.353), read("labels-idx1", 8).long()


def make_net() -> nn.Module:
    layers = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


@torch.no_grad()
def accuracy(net: nn.Module, images: Tensor, labels: Tensor) -> float:
    return (net(images).argmax(1) == labels).float().mean().item()


def main(data_dir: str, device: str) -> None:
    images, labels = load(data_dir, "train", device)
    net = make_net().to(device)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for _ in range(5):
        for batch in torch.randperm(54_000, device=device).split(128):
            optimizer.zero_grad()
            cross_entropy(net(images.index_select(0, batch)), labels[batch]).backward()
            optimizer.step()
        print(accuracy(net, images[54_000:], labels[54_000:]))
    print(accuracy(net, *load(data_dir, "t10k", device)))
