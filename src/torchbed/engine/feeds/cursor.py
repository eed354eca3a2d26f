"""Where training stands in its data, and which batches the next update takes."""

import math
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from typing import Any

from torchbed.engine import rng
from torchbed.engine.contracts import Data, Stateful
from torchbed.engine.feeds.batches import FeedOptions, MicroBatch
from torchbed.engine.feeds.datasets import DatasetFeed
from torchbed.engine.feeds.kinds import Feed, make_feed
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

_SIZE = attrgetter("size")


class Cursor(Stateful):
    """Yields windows of `accumulate_grad_batches` batches.

    It moves before it yields, so a checkpoint after an update points at the next window.
    """

    feed: Feed

    def __init__(self, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        self.data, self.runtime, self.options = data, runtime, options
        self.window_size = runtime.settings.accumulate_grad_batches
        self.updates_per_window = 1
        self.samples = 0  # this rank's, in the window that was yielded last
        self.split: Any = None
        self.start_epoch(0)

    def start_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.position = 0  # in the feed, after the last window
        self.exhausted = False
        self._had_samples = False
        with rng.isolated(rng.derive(self.options.seed, "split", epoch)):
            split = self.data.train_split(self._data_epoch)
        if split is None:
            raise UsageError("There is no training data. Set data.train.")
        if split is self.split:
            self.feed.measure()  # it may have grown
        else:
            self._open_feed(split)
        # Exact, unless the data's length is an estimate or its sequences differ in length.
        windows = self.feed.length and math.ceil(self.feed.length / self.window_size)
        self.steps_per_epoch = windows and windows * self.updates_per_window

    def windows(self) -> Iterator[list[MicroBatch]]:
        """The rest of the epoch."""
        for window, is_last in self._read_windows():
            self.position, self.exhausted = window[-1].position, is_last
            self.samples = sum(map(_SIZE, window))
            yield window
        self._end_epoch()

    def first_batch(self) -> Any:
        """A small batch for a trial pass. Training is not affected."""
        return self.feed.first_batch(self._data_epoch)

    def _open_feed(self, split: Any) -> None:
        self.split, self.feed = split, make_feed(split, self.data, self.runtime, self.options)
        self._is_stream = not isinstance(self.feed, DatasetFeed)
        if self._is_stream and self.runtime.settings.sync_batchnorm:
            raise UsageError("trainer.sync_batchnorm needs a map-style Dataset as data.train.")

    @property
    def _data_epoch(self) -> int:
        return 0 if self.runtime.settings.overfit_batches else self.epoch

    def _read_windows(self) -> Iterator[tuple[list[MicroBatch], bool]]:
        """Each window that has a sample on some rank, and whether it is known to be the last."""
        batches = self.feed.batches(self._data_epoch, self.position)
        while True:
            window = self._next_window(batches)
            has_samples: int = not self._is_stream or any(map(_SIZE, window))
            self._announce(window)
            if self._is_stream and self.runtime.world_size > 1:
                # A rank whose stream has run out gets empty batches until all have.
                longest, has_samples = self.runtime.status.longest_window(self.window_size)
                window += [MicroBatch(None, 0, self.position + longest)] * (longest - len(window))
            if not window:
                return
            is_last = len(window) < self.window_size or window[-1].position == self.feed.end
            if is_last and next(batches, None):
                raise UsageError("data.train gives more batches than its len() says.")
            if has_samples:
                self._had_samples = True
                yield window, is_last
            else:
                self.position = window[-1].position

    def _announce(self, window: list[MicroBatch]) -> None:
        if self.runtime.world_size > 1:
            self.runtime.status.announce(len(window), sum(each.size > 0 for each in window))

    def _next_window(self, batches: Iterator[MicroBatch]) -> list[MicroBatch]:
        return list(islice(batches, self.window_size))

    def _end_epoch(self) -> None:
        if not self.position:
            raise UsageError(
                f"data.train gave no batch in epoch {self.epoch}. It must not be empty, and "
                "must start anew each time that it is iterated (a generator doesn't)."
            )
        if not self._had_samples:
            raise UsageError(
                f"data.train gave no batch to train on in epoch {self.epoch}: each was empty, "
                "short under data.drop_last, or a lone sample, which BatchNorm can't take."
            )
        self.exhausted = True

    def _layout(self) -> dict[str, Any]:
        """What a position in a stream depends on."""
        is_sharded = not isinstance(self.feed, DatasetFeed) and self.feed.is_sharded
        shards = self.runtime.world_size if is_sharded else 1
        return {"batch_size": self.data.batch_size, "shards": shards}

    def _feed_state(self) -> dict[str, Any]:
        return self.feed.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "exhausted": self.exhausted,
            "chunk": 0,  # this and `hidden` are for `TimeChunkCursor`, which may continue the run
            "hidden": [],
            "feed": self._feed_state(),
            "layout": self._layout(),
            "world_size": self.runtime.world_size,
            "stores_order": self.options.stores_order,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["stores_order"]:
            self.options = self.options._replace(stores_order=True)
            if isinstance(self.feed, DatasetFeed):
                self.feed.options = self.options
        self.start_epoch(state["epoch"])
        self.position, self.exhausted = state["position"], state["exhausted"]
        self._had_samples = self.position > 0
        in_mid_epoch = (self.position or state["chunk"]) and not self.exhausted
        if state["layout"] == self._layout():
            self.feed.load_state_dict(state["feed"])
        elif self._is_stream and in_mid_epoch:
            raise UsageError(
                "data.train is a loader or a stream, so in mid-epoch it continues only as it was "
                f"saved: data.batch_size={state['layout']['batch_size']} on "
                f"{state['world_size']} process(es). Change these at the end of an epoch."
            )
