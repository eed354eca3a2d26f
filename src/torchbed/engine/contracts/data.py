"""What the trainer asks of data."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchbed.utils.hints import Count, Positive, check_value
from torchbed.utils.roles import PLACES_SAMPLES, Role

Spec = dict[str, Any]  # plain facts about the data (shape, classes); they travel in checkpoints


class BatchedDataset(Dataset[Any]):
    """A data set that loads and augments a whole batch at once."""

    def __len__(self) -> int:
        raise NotImplementedError

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Any:
        """`seeds` holds 62 random bits per sample: the only randomness that this may use."""
        raise NotImplementedError

    def move_to(self, device: torch.device) -> bool:
        """Moves the samples to the device. False if they are read from disk instead."""
        return False


class Data:
    """The splits of a data set.

    A split is a `Dataset`, which the trainer shuffles, batches and divides among the processes,
    or any other iterable of ready batches. `val` and `test` may be dicts of named splits.
    """

    def __init__(
        self,
        train: Any = None,
        val: Annotated[Any, Role.SCORING] = None,
        test: Annotated[Any, Role.SCORING] = None,
        batch_size: Positive = 64,
        num_workers: Annotated[Count, Role.NEUTRAL] = 0,
        shuffle: Annotated[bool, PLACES_SAMPLES] = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        check_value("data.batch_size", batch_size, Positive)
        self.train, self.val, self.test = train, val, test
        self.batch_size = batch_size  # of all processes together
        self.num_workers = num_workers
        self.shuffle = shuffle
        self.collate_fn = collate_fn

    def prepare(self) -> None:
        """Downloads and writes files. One process per machine runs this at a time."""

    def setup(self, trained_on: Spec | None) -> Spec:
        """Builds the splits on every rank and describes them.

        `trained_on` is a checkpoint's spec, whose classes and preprocessing must be kept.
        """
        return trained_on or {}

    def train_split(self, epoch: int) -> Any:
        """Override this to rebuild the training data every epoch."""
        return self.train
