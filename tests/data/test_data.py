"""The built-in data sets, their files and their augmentation."""

import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from harness import assert_identical, put_fashion_mnist
from hypothesis import given
from hypothesis import strategies as st
from parts import Stream, points, trainer
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets
from torchvision.transforms import functional

from torchbed.data.custom import Custom
from torchbed.data.digits import Digits
from torchbed.data.downloaded import CIFAR10, MNIST, FashionMNIST
from torchbed.data.images import Preprocessing
from torchbed.engine import Data
from torchbed.nets.cnn import CNN
from torchbed.nets.mlp import MLP
from torchbed.tasks.classifier import Classifier
from torchbed.utils.errors import UsageError


def ready(data):
    data.prepare()
    data.setup(None)
    return data


def write_mnist(folder):
    folder.mkdir(parents=True)
    for split, count in (("train", 30), ("t10k", 10)):
        pixels = np.random.default_rng(count).integers(0, 256, (count, 28, 28), np.uint8)
        images = struct.pack(">4I", 2051, count, 28, 28) + pixels.tobytes()
        labels = struct.pack(">2I", 2049, count) + bytes(index % 10 for index in range(count))
        for kind, content in (("images-idx3", images), ("labels-idx1", labels)):
            (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))


def write_cifar(root):
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        pixels = np.random.default_rng(seed).integers(0, 256, (10, 3072), np.uint8)
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": [*range(10)]}, 2))
    return pixels


def test_the_digits_are_scikit_learns_and_the_test_split_is_fixed():
    first, second = ready(Digits()), ready(Digits(split_seed=1))
    rows = [
        tuple(x.flatten().tolist()) for s in (first.train, first.val, first.test) for x in s.images
    ]
    assert sorted(rows) == sorted(map(tuple, load_digits().data.tolist()))
    assert torch.equal(first.test.images, second.test.images)
    assert not torch.equal(first.val.images, second.val.images)


def test_fashion_mnist_is_read_as_torchvision_reads_it(tmp_path):
    put_fashion_mnist(tmp_path)
    compressed = ready(FashionMNIST(tmp_path, download=False, mean=[0.3], std=[0.4]))
    for path in tmp_path.rglob("*.gz"):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    theirs = datasets.FashionMNIST(tmp_path, train=False)
    for data in (compressed, ready(FashionMNIST(tmp_path, download=False, mean=[0.3], std=[0.4]))):
        assert (len(data.train), len(data.val), list(data.classes)) == (54000, 6000, theirs.classes)
        assert_identical([data.test.images[:, 0], data.test.labels], [theirs.data, theirs.targets])
        images, _ = data.test.load_batch(torch.tensor([5]), torch.tensor([1]))
        expected = functional.normalize(functional.to_tensor(theirs[5][0]), [0.3], [0.4])
        torch.testing.assert_close(images[0], expected)


def test_cifar_from_its_folder_or_its_archive(tmp_path):
    pixels = write_cifar(tmp_path / "a")
    (tmp_path / "b").mkdir()
    with tarfile.open(tmp_path / "b/cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a/cifar-10-batches-py", "cifar-10-batches-py")
    for root in "ab":
        data = ready(CIFAR10(tmp_path / root, download=False))
        assert len(data.train) == 45 and np.array_equal(data.test.images.flatten(1), pixels)
    (tmp_path / "a/cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(print))
    with pytest.raises(UsageError, match="test_batch is damaged"):
        ready(CIFAR10(tmp_path / "a"))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """MNIST on a loopback server."""
    write_mnist(tmp_path / "served")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = sorted((tmp_path / "served").iterdir())
        sums = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in files]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "resources", sums)
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        yield files
        server.shutdown()


def test_a_download_and_a_failed_one(tmp_path, mirror):
    assert len(ready(MNIST(tmp_path / "good")).test) == 10
    assert len(datasets.MNIST(tmp_path / "good")) == 30
    mirror[-1].unlink()
    with pytest.raises(
        UsageError, match=r"Put train-images-idx3-ubyte.gz, .* into .*bad/MNIST/raw"
    ):
        ready(MNIST(tmp_path / "bad"))
    assert not list((tmp_path / "bad").iterdir())


@pytest.mark.slow
def test_runs_that_start_together_prepare_once(shell):
    (shell.folder / "slow.py").write_text(
        "import os, time\nfrom torchbed.data.digits import Digits\n"
        "class Slow(Digits):\n    def prepare(self):\n        if not os.path.exists('ready'):\n"
        "            print('preparing'); time.sleep(2); open('ready', 'w').close()\n"
    )
    options = ("data._target_=slow.Slow", "debug=fdr")
    commands = [
        shell.train(*options),
        shell.train(*options),
        shell.train(*options, "trainer=ddp_sim"),
    ]
    assert sum(command.succeeds().count("preparing") for command in commands) == 1


@given(st.integers(0, 2**62 - 1), st.integers(0, 3))
def test_an_augmented_image_is_a_flipped_or_shifted_one(seed, padding):
    image = torch.arange(1, 61, dtype=torch.uint8).view(3, 4, 5)
    preprocess = Preprocessing({"mean": [0.0], "std": [1.0]}, True, padding, white=1)
    result = preprocess(image[None], torch.tensor([seed]))[0]
    padded = functional.pad(functional.hflip(image) if seed % 2 else image, padding).float()
    shifts = range(2 * padding + 1)
    assert any(
        torch.equal(result, functional.crop(padded, y, x, 4, 5)) for y in shifts for x in shifts
    )


def test_every_shift_and_flip_is_about_equally_likely():
    image = torch.arange(1, 17, dtype=torch.uint8).view(1, 1, 4, 4).expand(9000, -1, -1, -1)
    seeds = torch.randint(2**62, (9000,), generator=torch.Generator().manual_seed(0))
    results = Preprocessing({"mean": [0.0], "std": [1.0]}, True, 1)(image, seeds)
    counts = results.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 18 and counts.min() > 400


def assert_runs_on_each_data_set(tmp_path, net):
    write_mnist(tmp_path / "MNIST/raw")
    write_cifar(tmp_path)
    sets = [Digits(batch_size=4), MNIST(tmp_path, batch_size=4), CIFAR10(tmp_path, batch_size=4)]
    for data in sets:
        fit = trainer(max_steps=1, limit_val_batches=1, limit_test_batches=1).fit
        assert fit(Classifier(net), data).metrics["test/loss"] > 0


@pytest.mark.parametrize("net", [MLP, CNN])
def test_each_network_runs_on_each_data_set(tmp_path, net):
    assert_runs_on_each_data_set(tmp_path, net)


@pytest.mark.parametrize(
    "split", [points(), Stream(points()), DataLoader(points(), 8), [points()[:]]]
)
def test_custom_data_tells_its_shape_and_classes(split):
    spec = Custom(split).setup(None)
    assert (spec["input_shape"], spec["num_classes"]) == ([4], 3)


def test_a_split_that_is_empty_is_refused():
    with pytest.raises(UsageError, match=r"data\.test is empty"):
        trainer().fit(Classifier(torch.nn.Linear(4, 3)), Data(points(), test=points(0)))


def test_splits_with_other_classes_are_refused(tmp_path):
    for folder in ("train/a", "train/b", "train/c", "test/b", "test/c"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / folder / "0.png")
    train, test = (
        datasets.ImageFolder(tmp_path / name, functional.to_tensor) for name in ("train", "test")
    )
    assert Custom(train, train).setup(None)["classes"] == ["a", "b", "c"]
    with pytest.raises(UsageError, match=r"data.test differ .* \(a\)"):
        Custom(train, train, DataLoader(test)).setup(None)


def test_one_logit_is_no_classifier():
    data = Custom(TensorDataset(torch.randn(20, 4), torch.randint(2, (20, 1)).float()))
    with pytest.raises(UsageError, match="two or more classes"):
        trainer().fit(Classifier(torch.nn.Linear(4, 1)), data)
