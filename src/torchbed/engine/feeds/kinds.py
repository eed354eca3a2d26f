"""Chooses the feed for a split."""

from typing import Any

from torchbed.engine.contracts import Data
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import FeedOptions
from torchbed.engine.feeds.datasets import DatasetFeed
from torchbed.engine.feeds.recorded import RecordedFeed
from torchbed.engine.feeds.streams import StreamFeed
from torchbed.engine.runtime import Runtime

Feed = DatasetFeed | StreamFeed | RecordedFeed


def make_feed(split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> Feed:
    if iterables.is_map_style(split):
        return DatasetFeed(split, data, runtime, options)
    feed = StreamFeed(split, data, runtime, options)
    must_repeat = options.training and runtime.settings.overfit_batches
    return RecordedFeed(feed) if must_repeat and not isinstance(split, list | tuple) else feed
