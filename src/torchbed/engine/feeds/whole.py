"""All of a split's batches on every rank, beside the training and without disturbing it."""

import copy
from collections.abc import Generator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader

from torchbed.engine.contracts import Data
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import FeedOptions
from torchbed.engine.feeds.datasets import DatasetFeed
from torchbed.engine.feeds.sharding import known_sharding
from torchbed.engine.feeds.streams import StreamFeed
from torchbed.engine.runtime import Runtime


def can_read_whole(split: Any, data: Data, runtime: Runtime, name: str) -> bool:
    if iterables.is_map_style(split):
        return True
    if name == "train" and (iterables.is_stream(split) or iterables.has_state(split)):
        return False  # training stands somewhere in it
    return known_sharding(split, data, name, runtime) is False


def read_whole(
    split: Any, data: Data, runtime: Runtime, options: FeedOptions
) -> Generator[Any, None, None]:
    """The batches, on the device."""
    feed: DatasetFeed | StreamFeed
    if iterables.is_map_style(split):
        feed = DatasetFeed(split, data, runtime.alone(), options)
    else:
        if isinstance(split, DataLoader):
            split = copy.copy(split)
            split._iterator = None  # persistent workers may be in the middle of an epoch
        feed = StreamFeed(split, data, runtime.alone(), options._replace(training=False))
    with closing(feed.batches(0)) as batches:
        for micro_batch in batches:
            if micro_batch.size:
                yield runtime.move(micro_batch.batch)
