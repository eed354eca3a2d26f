"""Reading a folder of JPEGs."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from benchmarks.measure import compare
from torchbed.data.image_folder import ImageFolder
from torchbed.engine.feeds import FeedOptions, make_feed
from torchbed.engine.runtime import Runtime
from torchbed.utils.settings import Settings

MEAN = STD = [0.5] * 3


def write_jpegs(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(count):
        (folder := root / str(index % 4)).mkdir(exist_ok=True)
        coarse = Image.fromarray(generator.integers(0, 256, (47, 62, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(
            folder / f"{index}.jpg", quality=90
        )


def drain(batches: Iterable[object], start: float) -> float:
    for _ in batches:
        pass
    return time.perf_counter() - start


def theirs(root: str, size: int, workers: int) -> float:
    start = time.perf_counter()
    steps = [
        transforms.Resize(size),
        transforms.CenterCrop(size),
        transforms.RandomHorizontalFlip(),
    ]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    dataset = datasets.ImageFolder(root, transform)
    return drain(torch.utils.data.DataLoader(dataset, 32, True, num_workers=workers), start)


def ours(root: str, size: int, workers: int) -> float:
    start = time.perf_counter()
    options = {"mean": MEAN, "std": STD, "flip": True, "batch_size": 32, "num_workers": workers}
    data = ImageFolder(root, size, test_fraction=0, val_fraction=0, **options)
    data.setup(None)
    reading = FeedOptions("train", seed=0, limit=1.0, training=True, shuffle=True)
    feed = make_feed(data.train, data, Runtime(Settings(accelerator="cpu")), reading)
    return drain(feed.batches(epoch=0), start)


def image_folder(options: Namespace) -> None:
    """Indexing 1,000 JPEGs of 500x375, then one epoch: resize, crop, flip and normalise."""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(Path(root), 1000)
        for size, workers in ((224, 0), (224, 2), (64, 2)):
            print(f"{size} pixels, {workers} workers")
            sides = {"torchvision": theirs, "torchbed": ours}
            compare({n: partial(f, root, size, workers) for n, f in sides.items()}, options.rounds)
