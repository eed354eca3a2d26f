"""Image sets that live on the device as tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchbed.data import hashes
from torchbed.data.described import Samples
from torchbed.data.images import ImageData, Preprocessing
from torchbed.engine import BatchedDataset, Spec

Labelled = tuple[Tensor, Tensor]  # 8-bit images (count, channels, height, width), and labels


class ImageTensors(BatchedDataset):
    def __init__(
        self, images: Tensor, labels: Tensor, preprocess: Preprocessing, white: int = 255
    ) -> None:
        self.images, self.labels, self.preprocess, self.white = images, labels, preprocess, white

    def __len__(self) -> int:
        return len(self.labels)

    def move_to(self, device: torch.device) -> bool:
        self.images, self.labels = self.images.to(device), self.labels.to(device)
        self.preprocess.move_to(device)
        return True

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Labelled:
        images = self.preprocess(self.images.index_select(0, indices), seeds)
        return images, self.labels.index_select(0, indices)

    def image(self, index: int) -> Tensor:
        """A copy for transforms, to which 255 is white."""
        return (self.images[index] * (255 / self.white)).round().byte()


class InMemoryImages(ImageData):
    """A subclass names its classes and reads its two official splits."""

    classes: Sequence[str]
    white = 255  # the brightest pixel value

    def read(self, train: bool) -> Labelled:
        raise NotImplementedError

    def setup(self, trained_on: Spec | None) -> Spec:
        images, labels = self.read(train=True)
        spec = self.describe(images.shape[1:], self.classes, trained_on)
        split = self.splitter.split(self, self._samples(images, labels))
        kept, held = (torch.from_numpy(split[stage]) for stage in ("train", "val"))

        def dataset(images: Tensor, labels: Tensor, training: bool = False) -> ImageTensors:
            preprocess = self.preprocessing(spec, training, self.white)
            return ImageTensors(images, labels, preprocess, self.white)

        self.train = dataset(images.index_select(0, kept), labels[kept], training=True)
        self.val = dataset(images.index_select(0, held), labels[held]) if len(held) else None
        self.test = dataset(*self.read(train=False))
        split.add_given("test", self._samples(self.test.images, self.test.labels))
        return self.complete_splits(spec)

    def _samples(self, images: Tensor, labels: Tensor) -> Samples:
        return Samples(len(labels), hashes.of_rows(images), labels.numpy(), self.classes)
