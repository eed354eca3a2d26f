"""MNIST, Fashion-MNIST and CIFAR-10: torchvision downloads them, into its own layout.

They are read here, since torchvision takes neither compressed files nor other checksums.
"""

import gzip
import logging
import os
import pickle
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
import torch
from torch import Tensor

from torchbed.data.in_memory import InMemoryImages, Labelled
from torchbed.engine import Role, UsageError
from torchbed.utils.hints import ForBaseClass

log = logging.getLogger(__name__)


class Downloaded(InMemoryImages):
    name: str  # of torchvision's class

    def __init__(
        self,
        root: Annotated[str, Role.PATH, Role.SCORING],
        download: Annotated[bool, Role.NEUTRAL] = True,
        **options: ForBaseClass,
    ) -> None:
        super().__init__(**options)
        self.root, self.download = Path(root), download

    def missing_files(self) -> list[Path]:
        raise NotImplementedError

    def prepare(self) -> None:
        if not (missing := self.missing_files()):
            return
        advice = f"Put {', '.join(path.name for path in missing)} into {missing[0].parent}."
        if not self.download:
            raise UsageError(f"{self.name} is missing and data.download is false. {advice}")
        from torchvision import datasets

        log.info("Downloading %s to %s", self.name, self.root)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            # Aside first, so that an aborted download leaves no half of a file in place.
            with tempfile.TemporaryDirectory(prefix=".download-", dir=self.root) as temporary:
                getattr(datasets, self.name)(temporary, download=True)
                for path in sorted(filter(Path.is_file, Path(temporary).rglob("*"))):
                    target = self.root / path.relative_to(temporary)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    os.replace(path, target)
        except (OSError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UsageError(f"Could not download {self.name}: {reason}\n{advice}") from error


class MNIST(Downloaded):
    name = "MNIST"
    classes = tuple("0123456789")

    def missing_files(self) -> list[Path]:
        return [path for train in (True, False) for path in self._files(train) if not path.exists()]

    def read(self, train: bool) -> Labelled:
        images, labels = map(_read_idx, self._files(train))
        if len(images) != len(labels):
            raise UsageError(f"{self._files(train)[0]} and its labels differ in length.")
        return images.unsqueeze(1), labels.long()

    def _files(self, train: bool) -> list[Path]:
        folder, split = self.root / self.name / "raw", "train" if train else "t10k"
        plain = [folder / f"{split}-{kind}-ubyte" for kind in ("images-idx3", "labels-idx1")]
        return [path if path.exists() else path.with_suffix(".gz") for path in plain]


class FashionMNIST(MNIST):
    name = "FashionMNIST"
    classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )


class CIFAR10(Downloaded):
    name = "CIFAR10"
    classes = (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    )

    def missing_files(self) -> list[Path]:
        archive = self.root / "cifar-10-python.tar.gz"
        return [] if self._is_unpacked() or archive.exists() else [archive]

    def read(self, train: bool) -> Labelled:
        batches = [self._read_batch(member) for member in self._members(train)]
        images = torch.from_numpy(np.concatenate([batch["data"] for batch in batches]))
        labels = torch.tensor([label for batch in batches for label in batch["labels"]])
        return images.view(-1, 3, 32, 32), labels

    def _members(self, train: bool) -> list[str]:
        names = [f"data_batch_{number}" for number in range(1, 6)] if train else ["test_batch"]
        return [f"cifar-10-batches-py/{name}" for name in names]

    def _is_unpacked(self) -> bool:
        members = [*self._members(True), *self._members(False)]
        return all((self.root / member).exists() for member in members)

    def _read_batch(self, member: str) -> dict[str, Any]:
        if self._is_unpacked():
            with _reading(self.root / member) as file:
                return _ArrayUnpickler(file, encoding="latin1").load()
        with (
            _reading(self.root / "cifar-10-python.tar.gz") as file,
            tarfile.open(fileobj=file, mode="r|") as archive,
        ):
            for entry in archive:
                if entry.name == member and (content := archive.extractfile(entry)):
                    return _ArrayUnpickler(content, encoding="latin1").load()
            raise EOFError


class _ArrayUnpickler(pickle.Unpickler):
    """No checksum vouches for these pickles, so they may hold arrays and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy": ("_reconstruct", "_frombuffer", "ndarray", "dtype"),
            "_codecs": ["encode"],
        }
        if name not in allowed.get(module.partition(".")[0], ()):
            raise pickle.UnpicklingError(name)
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    errors = (OSError, EOFError, ValueError, zlib.error, struct.error)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            yield file  # type: ignore[misc]
    except (*errors, pickle.UnpicklingError, tarfile.TarError) as error:
        raise UsageError(f"{path} is damaged. Delete it, and it is downloaded again.") from error


def _read_idx(path: Path) -> Tensor:
    with _reading(path) as file:
        (dimensions,) = struct.unpack(">3xB", file.read(4))
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        return torch.from_numpy(np.frombuffer(bytearray(file.read()), np.uint8).reshape(shape))
