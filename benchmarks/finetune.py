"""`experiment=finetune` on few images, beside training from scratch and a plain timm loop."""

import math
import statistics
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.measure import run_python
from torchbed import Run
from torchbed.data.downloaded import FashionMNIST
from torchbed.utils.text import format_table

EPOCHS, SEEDS = 10, 3
PER_CLASS = {"train": 45, "val": 5, "test": 200}


def write_folder(root: Path, data_dir: str) -> None:
    """500 of Fashion-MNIST's training images, and 2,000 of its test images to score on."""
    fashion = FashionMNIST(data_dir)
    fashion.prepare()
    for split, count in PER_CLASS.items():
        images, labels = fashion.read(train=split != "test")
        start = PER_CLASS["train"] if split == "val" else 0
        for label in range(10):
            (folder := root / split / str(label)).mkdir(parents=True)
            for index, image in enumerate(images[labels == label][start : start + count]):
                Image.fromarray(image[0].numpy()).save(folder / f"{index}.png")


def plain_loop(root: Path, size: int, seed: int, device: str) -> float:
    """The same recipe by hand. Returns the test accuracy of the best epoch."""
    import timm

    torch.manual_seed(seed)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(device)
    config = net.pretrained_cfg
    ending = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
        v2.Normalize(config["mean"], config["std"]),
    ]
    mode = v2.InterpolationMode(config["interpolation"])
    crop = [v2.Resize(int(size / config["crop_pct"]), mode), v2.CenterCrop(size)]
    augment = [v2.RandomResizedCrop(size, (0.6, 1), interpolation=mode), v2.RandomHorizontalFlip()]
    train = DataLoader(ImageFolder(root / "train", v2.Compose(augment + ending)), 32, shuffle=True)
    groups = [
        {
            "params": [p],
            "lr": 1e-2 if name.startswith("fc.") else 2e-3,
            "weight_decay": 0.05 * (p.ndim > 1),
        }
        for name, p in net.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    total = EPOCHS * len(train)
    warmup = total // 10

    def factor(step: int) -> float:
        done = (step - warmup) / (total - warmup)
        return (step + 1) / warmup if step < warmup else (1 + math.cos(math.pi * done)) / 2

    @torch.no_grad()
    def accuracy(split: str) -> float:
        net.eval()
        images = ImageFolder(root / split, v2.Compose(crop + ending))
        hits = (net(x.to(device)).argmax(1).cpu() == y for x, y in DataLoader(images, 64))
        return sum(each.sum().item() for each in hits) / len(images)

    scheduler, best, kept = torch.optim.lr_scheduler.LambdaLR(optimizer, factor), -1.0, {}
    for _ in range(EPOCHS):
        net.train()
        for images, labels in train:
            optimizer.zero_grad()
            cross_entropy(net(images.to(device)), labels.to(device), label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
        if (score := accuracy("val")) > best:
            best, kept = score, {name: x.clone() for name, x in net.state_dict().items()}
    net.load_state_dict(kept)
    return accuracy("test")


def finetune(options: Namespace) -> None:
    """Test accuracy of a ResNet-18 after 500 images: at 224 pixels on a GPU, else at 64."""
    size, device = (224, "gpu") if options.device == "cuda" else (64, "cpu")
    with tempfile.TemporaryDirectory() as folder:
        write_folder(root := Path(folder, "images"), options.data_dir)

        def recipe(seed: int, *typed: str) -> float:
            run = tempfile.mkdtemp(dir=folder)
            common = ("experiment=finetune", f"data.root={root}", f"data.image_size={size}")
            place = (f"trainer.accelerator={device}", f"hydra.run.dir={run}")
            run_python("train.py", *common, *place, f"seed={seed}", *typed)
            return Run(run).result["metrics"]["test/acc"]

        scratch = (
            "model.net.pretrained=false",
            "model.lr_scale.net.backbone=1",
            "model.optimizer.lr=1e-3",
        )
        sides = {
            "experiment=finetune": recipe,
            "plain timm loop": lambda seed: plain_loop(root, size, seed, options.device),
            "from scratch": lambda seed: recipe(seed, *scratch),
        }
        rows = [("", "test accuracy", "by seed")]
        for name, train in sides.items():
            scores = [train(seed) for seed in range(SEEDS)]
            spread = f"{statistics.fmean(scores):.3f} ± {statistics.stdev(scores):.3f}"
            rows.append((name, spread, ", ".join(f"{score:.3f}" for score in scores)))
        print(format_table(rows))
