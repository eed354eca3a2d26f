"""Reading a folder of JPEGs."""

import io
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

from benchmarks.measure import compare
from torchbed.data import hashes
from torchbed.engine.batches import FeedOptions
from torchbed.engine.cursor import make_feed
from torchbed.engine.runtime import Runtime
from torchbed.extras.image_folder.data import ImageFolder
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


def ours(root: str, size: int, workers: int, transform: object = None) -> float:
    start = time.perf_counter()
    options = {"mean": MEAN, "std": STD, "batch_size": 32, "num_workers": workers}
    options |= {"transform": transform, "flip": transform is None}
    data = ImageFolder(root, size, test_fraction=0, val_fraction=0, **options)
    data.setup(None)
    reading = FeedOptions("train", seed=0, limit=1.0, training=True, shuffle=True)
    feed = make_feed(data.train, data, Runtime(Settings(accelerator="cpu")), reading)
    return drain(feed.batches(epoch=0), start)


def augmentation(size: int) -> list[v2.Transform]:
    return [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]


def theirs_augmented(root: str, size: int, workers: int, as_tensors: bool) -> float:
    """On tensors, as torchvision advises, or on Pillow's images, as most code has it."""
    start = time.perf_counter()
    steps = (
        [v2.ToImage(), *augmentation(size)] if as_tensors else [*augmentation(size), v2.ToImage()]
    )
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    dataset = datasets.ImageFolder(root, v2.Compose(steps))
    return drain(torch.utils.data.DataLoader(dataset, 32, True, num_workers=workers), start)


def image_folder(options: Namespace) -> None:
    """Indexing 1,000 JPEGs of 500x375, then one epoch: resize, crop, flip and normalise."""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(Path(root), 1000)
        for size, workers in ((224, 0), (224, 2), (64, 2)):
            print(f"{size} pixels, {workers} workers")
            sides = {"torchvision": theirs, "torchbed": ours}
            compare({n: partial(f, root, size, workers) for n, f in sides.items()}, options.rounds)


def image_transforms(options: Namespace) -> None:
    """The same folder at 224 pixels, with a random resized crop, flips and TrivialAugment."""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(Path(root), 1000)
        for workers in (0, 2):
            print(f"{workers} workers")
            sides = {
                "torchvision, on tensors": partial(theirs_augmented, root, 224, workers, True),
                "torchvision, on Pillow": partial(theirs_augmented, root, 224, workers, False),
                "torchbed": partial(ours, root, 224, workers, augmentation(224)),
            }
            compare(sides, options.rounds)


def copies(options: Namespace) -> None:
    """Setting up a folder of 100,000 JPEGs of 20 kB, of which 1,000 are copies."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as root:
        generator, paths = np.random.default_rng(0), []
        noise = Image.fromarray(generator.integers(0, 256, (176, 176, 3), np.uint8))
        noise.save(file := io.BytesIO(), "JPEG")
        for index in range(100_000):
            (folder := Path(root, str(index % 100))).mkdir(exist_ok=True)
            paths.append(str(folder / f"{index}.jpg"))
            # A decoder ignores what follows the image.
            Path(paths[-1]).write_bytes(file.getvalue() + (index % 99_000).to_bytes(4))
        sides = {
            "all of the setup": lambda: ImageFolder(root).setup(None),
            "hashing the files": lambda: hashes.of_files(paths),
        }
        compare({name: partial(seconds, work) for name, work in sides.items()}, options.rounds)
