"""What all feeds share: their options, the batches that they yield, and each rank's share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchbed.engine.contracts.data import Collate, Data
from torchbed.engine.feeds.counting import count_samples
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError


class MicroBatch(NamedTuple):
    """This rank's share of one batch."""

    batch: Any  # None if this rank has no sample of it
    size: int
    position: int  # where the feed stands after this batch
    is_guessed: bool = False  # whether `size` may be wrong
    kwargs: Mapping[str, Any] = {}  # further arguments for `training_step`

    @classmethod
    def counted(cls, batch: Any, asked: int, position: int) -> "MicroBatch":
        """For what a user's function made of `asked` samples."""
        size, is_guessed = count_samples(batch, asked)
        return cls(batch, size, position, is_guessed)


class FeedOptions(NamedTuple):
    name: str  # of the split
    seed: int
    limit: int | float  # a number of batches, or a share of them
    training: bool = False
    shuffle: bool = False
    smallest: int = 1  # the fewest samples that a micro-batch may have
    stores_order: bool = False  # draws the order whole, also for a large set

    @property
    def is_limited(self) -> bool:
        return not (self.limit == 1 and isinstance(self.limit, float))


def own_collate(data: Data, options: FeedOptions) -> Collate | None:
    """The user's collate function for this feed, if there is one."""
    return (data.train_collate_fn if options.training else None) or data.collate_fn


def own_share(samples: range, runtime: Runtime, options: FeedOptions) -> range:
    """This rank's part of a batch's samples."""
    if runtime.world_size == 1:
        return samples
    smallest = 1 if runtime.settings.sync_batchnorm else options.smallest
    active = max(1, min(runtime.world_size, len(samples) // smallest))
    size, extra = divmod(len(samples), active)
    start = runtime.rank * size + min(runtime.rank, extra)
    return samples[start : start + size + (runtime.rank < extra)]


def apply_limit(batches: int | None, options: FeedOptions) -> int | None:
    """How many of the batches to read. None stands for an unknown number."""
    if isinstance(options.limit, int):
        return options.limit if batches is None else min(batches, options.limit)
    if batches is None and options.limit < 1:
        raise UsageError(
            f"data.{options.name} has no length, so a limit of {options.limit} means nothing. "
            "Give the limit as a number of batches."
        )
    return batches and max(1, math.floor(batches * options.limit + 1e-9))
