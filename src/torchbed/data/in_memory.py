"""Image sets that live on the device as tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchbed.data.images import ImageData, Preprocessing
from torchbed.data.splits import hold_out
from torchbed.engine import BatchedDataset, Spec

Labelled = tuple[Tensor, Tensor]  # 8-bit images (count, channels, height, width), and labels


class ImageTensors(BatchedDataset):
    def __init__(self, images: Tensor, labels: Tensor, preprocess: Preprocessing) -> None:
        self.images, self.labels, self.preprocess = images, labels, preprocess

    def __len__(self) -> int:
        return len(self.labels)

    def move_to(self, device: torch.device) -> bool:
        self.images, self.labels = self.images.to(device), self.labels.to(device)
        self.preprocess.move_to(device)
        return True

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Labelled:
        images = self.preprocess(self.images.index_select(0, indices), seeds)
        return images, self.labels.index_select(0, indices)


class InMemoryImages(ImageData):
    """A subclass names its classes and reads its two official splits."""

    classes: Sequence[str]
    white = 255  # the brightest pixel value

    def read(self, train: bool) -> Labelled:
        raise NotImplementedError

    def setup(self, trained_on: Spec | None) -> Spec:
        images, labels = self.read(train=True)
        spec = self.describe(images.shape[1:], self.classes, trained_on)
        kept, held = hold_out(len(labels), self.val_fraction, self.split_seed, "data.val_fraction")

        def dataset(images: Tensor, labels: Tensor, training: bool = False) -> ImageTensors:
            return ImageTensors(images, labels, self.preprocessing(spec, training, self.white))

        self.train = dataset(images.index_select(0, kept), labels[kept], training=True)
        self.val = dataset(images.index_select(0, held), labels[held]) if len(held) else None
        self.test = dataset(*self.read(train=False))
        return spec
