"""For `overfit_batches`: the same batches in every epoch, from a source that would give others."""

import copy
from collections.abc import Iterator
from typing import Any

from torchbed.engine.contracts import Stateful
from torchbed.engine.feeds.batches import MicroBatch
from torchbed.engine.feeds.streams import StreamFeed


class RecordedFeed(Stateful):
    """Reads the first epoch once, and keeps it in memory."""

    def __init__(self, feed: StreamFeed) -> None:
        self.recorded = [copy.deepcopy(micro_batch) for micro_batch in feed.batches(0)]
        self.length = self.end = feed.runtime.all_reduce_max(len(self.recorded))[0]
        self.is_sharded = feed.is_sharded

    def measure(self) -> None:
        """It never grows."""

    def batches(self, epoch: int, position: int = 0) -> Iterator[MicroBatch]:
        for micro_batch in self.recorded[position:]:
            yield copy.deepcopy(micro_batch)  # the task may change it in place

    def first_batch(self, epoch: int = 0) -> Any:
        return next((each.batch for each in self.batches(0) if each.size), None)
