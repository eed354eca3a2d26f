"""What the trainer asks of data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Count, Positive, check_value
from torchbed.utils.roles import PLACES_SAMPLES, Role

SPLIT_REVISION = 2  # of the rules that choose the scored samples. A run keeps those of its start.

Spec = dict[str, Any]  # plain facts about the data (shape, classes); they travel in checkpoints
Collate = Callable[[list[Any]], Any]
Sharded = bool | Sequence[Literal["train", "val", "test"]] | None


class BatchedDataset(Dataset[Any]):
    """A data set that loads and augments a whole batch at once."""

    def __len__(self) -> int:
        raise NotImplementedError

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Any:
        """Returns the batch. Derive all randomness from `seeds`, a 62-bit integer per sample."""
        raise NotImplementedError

    def move_to(self, device: torch.device) -> bool:
        """Moves the samples to the device. False if they are read from disk instead."""
        return False


class Data:
    """The splits of a data set.

    A split is a `Dataset`, which the trainer shuffles, batches and divides among the processes,
    or any other iterable of ready batches. `val` and `test` may be dicts of named splits. `train`
    may be a dict of sets, whose batches then arrive together.

    The `Annotated` roles say what changing a key means for a stored run: see docs/roles.md.
    """

    train_collate_fn: Collate | None = None  # replaces `collate_fn` in training
    drop_last: bool = False  # leaves out a last training batch that is short
    sample_weights: Any = None  # one for each training sample, to draw them with replacement
    # True if your loaders give each rank its own share already, or the splits for which they do.
    sharded: Sharded = None
    # From the training Dataset to a sampler, which yields the indices of each batch as a list.
    batch_sampler: Any = None
    ends_epoch: str | None = None  # in a dict of training sets, the one whose end is the epoch's
    batch_factors: Mapping[str, int] | None = None  # the others' samples for each sample of it
    task_needs: Mapping[str, Any] = {}  # the task's `data_needs()`; set before a new run's `setup`
    # Which samples were held out. `setup` finds the checkpoint's here, and a `Splitter` renews it.
    split_record: dict[str, Any] = {}  # noqa: RUF012
    follows_seed = False  # whether building it drew random numbers, so that each seed has its own

    def __init__(
        self,
        train: Any = None,
        val: Annotated[Any, Role.SCORING] = None,
        test: Annotated[Any, Role.SCORING] = None,
        batch_size: Positive = 64,
        num_workers: Annotated[Count, Role.NEUTRAL] = 0,
        shuffle: Annotated[bool, PLACES_SAMPLES] = True,
        collate_fn: Collate | None = None,
        train_collate_fn: Collate | None = None,
        drop_last: bool = False,
        sample_weights: Annotated[Any, PLACES_SAMPLES] = None,
        sharded: Sharded = None,
        batch_sampler: Annotated[Any, PLACES_SAMPLES] = None,
        ends_epoch: Annotated[str | None, PLACES_SAMPLES] = None,
        batch_factors: Annotated[Mapping[str, int] | None, PLACES_SAMPLES] = None,
    ) -> None:
        check_value("data.batch_size", batch_size, Positive)
        self.train, self.val, self.test = train, val, test
        self.batch_size = batch_size  # of all processes together
        self.num_workers = num_workers
        self.shuffle = shuffle
        self.collate_fn = collate_fn
        check_value("data.sharded", sharded, Sharded)
        # A subclass may state these as attributes, which an omitted argument leaves alone.
        if train_collate_fn:
            self.train_collate_fn = train_collate_fn
        if drop_last:
            self.drop_last = drop_last
        if sample_weights is not None:
            self.sample_weights = sample_weights
        if sharded is not None:
            self.sharded = sharded
        if batch_sampler is not None:
            self.batch_sampler = batch_sampler
        if ends_epoch:
            self.ends_epoch = ends_epoch
        if batch_factors:
            self.batch_factors = batch_factors

    def prepare(self) -> None:
        """Downloads and writes files. Only each machine's first rank runs this, under a lock."""

    def setup(self, trained_on: Spec | None) -> Spec:
        """Builds the splits on every rank and describes them.

        `trained_on` is a checkpoint's spec, whose classes and preprocessing must be kept.
        """
        return trained_on or {}

    def start_epoch(self, epoch: int, task: Any) -> None:
        """Makes data with the model: rollouts, pseudo-labels or mined pairs. Set `self.train`.

        It runs once for each epoch, with the same random numbers on every rank. A run that
        resumes in mid-epoch doesn't repeat it, so keep what it has made in `state_dict`.
        """

    def train_split(self, epoch: int) -> Any:
        """Override this to rebuild the training data every epoch.

        It may be called several times for one epoch, and must then return the same data.
        """
        return self.train

    def state_dict(self) -> dict[str, Any]:
        """What the training has changed in the data. Checkpoints keep it for each rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called when a run resumes, after `setup`."""

    @classmethod
    def preprocessor(cls, spec: Spec) -> nn.Module | None:
        """From a batch of raw inputs to what the task takes. An export starts with it."""
        return None

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        """The split to predict for `input=PATH`, preprocessed as the test split is."""
        raise UsageError(
            f"input= needs the data's preprocessing, and {cls.__name__} doesn't say how it reads "
            "new inputs. Give it a read_inputs method, or predict on data.test."
        )


def overrides(data: Data, method: str) -> bool:
    return getattr(type(data), method) is not getattr(Data, method)


def has_sharded(data: Data, split: str) -> bool:
    """Whether `data.sharded` says so of a split that may be a `Dataset`."""
    return split in (["train"] if data.sharded is True else data.sharded or [])
