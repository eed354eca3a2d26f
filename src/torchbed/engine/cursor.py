"""Where training stands in its data, and which batches the next update takes."""

import logging
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torchbed.engine import rng
from torchbed.engine.batches import DatasetFeed, Part, Plan
from torchbed.engine.containers import cut_along_time
from torchbed.engine.contracts import Data, Stateful
from torchbed.engine.runtime import Runtime
from torchbed.engine.streams import StreamFeed, make_feed
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)


class Cursor(Stateful):
    """Yields windows of `accumulate_grad_batches` batches, one time chunk after the other.

    It moves before it yields, so a checkpoint after the update points at the next one.
    """

    def __init__(self, data: Data, runtime: Runtime, plan: Plan) -> None:
        self.data, self.runtime, self.plan = data, runtime, plan
        self.window_size = runtime.settings.accumulate_grad_batches
        self.time_steps = runtime.settings.truncated_bptt_steps
        self.split: Any = None
        self.feed: DatasetFeed | StreamFeed
        self.open(0)

    def open(self, epoch: int) -> None:
        self.epoch = epoch
        self.position = 0  # in the feed, after the last whole window
        self.chunk = 0  # time chunks of the next window that are done
        self.hidden: list[Any] = []  # for each batch of that window
        self.exhausted = False
        self._feed_before_window: dict[str, Any] = {}
        with rng.isolated(rng.derive(self.plan.seed, "split", epoch)):
            split = self.data.train_split(self._data_epoch)
        if split is None:
            raise UsageError("There is no training data. Set data.train.")
        if split is self.split:
            self.feed.measure()  # it may have grown
        else:
            self.split, self.feed = split, make_feed(split, self.data, self.runtime, self.plan)
            self.is_stream = isinstance(self.feed, StreamFeed)
            if self.is_stream and self.runtime.settings.sync_batchnorm:
                raise UsageError("trainer.sync_batchnorm needs a map-style Dataset as data.train.")
            self._chunks = self._count_chunks()
        # Exact, unless the data's length is an estimate or its sequences differ in length.
        length = self.feed.length
        self.steps_per_epoch = length and math.ceil(length / self.window_size) * self._chunks

    def updates(self) -> Iterator[list[Part]]:
        for window, is_last in self._windows():
            if not self.time_steps:
                self.position, self.exhausted = window[-1].position, is_last
                yield window
                continue
            chunks = self._cut(window, self.time_steps)
            if not self.chunk or len(self.hidden) != len(window):
                self.hidden = [None] * len(window)
            for chunk in chunks[min(self.chunk, len(chunks) - 1) :]:
                self.chunk += 1
                if chunk is chunks[-1]:
                    self.position, self.exhausted, self.chunk = window[-1].position, is_last, 0
                yield chunk
        if not self.position:
            raise UsageError(
                f"data.train gave no batch in epoch {self.epoch}. It must not be empty, and "
                "must start anew each time that it is iterated (a generator doesn't)."
            )
        self.exhausted = True

    @property
    def _data_epoch(self) -> int:
        return 0 if self.runtime.settings.overfit_batches else self.epoch

    def _windows(self) -> Iterator[tuple[list[Part], bool]]:
        size, end = self.window_size, self.feed.end
        uneven = self.is_stream and self.runtime.world_size > 1
        parts = self.feed.batches(self._data_epoch, self.position)
        while True:
            if self.time_steps:
                self._feed_before_window = self.feed.state_dict()
            window = list(islice(parts, size))
            samples = sum(part.size for part in window) if self.is_stream else 1
            if uneven:  # a rank that has run out idles until all have
                longest, samples = self.runtime.largest(len(window), samples)
                window += [Part(None, 0, self.position + longest)] * (longest - len(window))
            if not window:
                return
            is_last = len(window) < size or window[-1].position == end
            if is_last and next(parts, None):
                raise UsageError("data.train gives more batches than its len() says.")
            if samples:
                yield window, is_last
            else:
                self.position = window[-1].position

    def _cut(self, window: list[Part], steps: int) -> list[list[Part]]:
        cuts = [cut_along_time(part.batch, steps) if part.size else [] for part in window]
        (longest,) = self.runtime.largest(max(map(len, cuts)))
        cuts = [cut + [(None, 0)] * (longest - len(cut)) for cut in cuts]
        return [
            [
                Part(batch, part.size * length, part.position)
                for part, (batch, length) in zip(window, chunk, strict=True)
            ]
            for chunk in zip(*cuts, strict=True)
        ]

    def _count_chunks(self) -> int:
        """Only of a new feed: a peek would send a used one back into an epoch that a limit cut."""
        batch = self.feed.first_batch() if self.time_steps and self.feed.length else None
        chunks = 1 if batch is None else len(cut_along_time(batch, self.time_steps or 1))
        return self.runtime.largest(chunks)[0]

    def _layout(self) -> dict[str, Any]:
        """What a position in a stream depends on."""
        whole = getattr(self.feed, "whole", True)
        return {
            "batch_size": self.data.batch_size,
            "shards": 1 if whole else self.runtime.world_size,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "exhausted": self.exhausted,
            "chunk": self.chunk,
            "hidden": self.hidden if self.chunk else [],
            "feed": self._feed_before_window if self.chunk else self.feed.state_dict(),
            "layout": self._layout(),
            "world_size": self.runtime.world_size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.open(state["epoch"])
        self.position, self.exhausted = state["position"], state["exhausted"]
        self.chunk, self.hidden = state["chunk"], self.runtime.move(state["hidden"])
        same_layout = state["layout"] == self._layout()
        if same_layout:
            self.feed.load_state_dict(state["feed"])
        elif self.is_stream and (self.position or self.chunk) and not self.exhausted:
            raise UsageError(
                "data.train is a loader or a stream, so in mid-epoch it continues only as it was "
                f"saved: data.batch_size={state['layout']['batch_size']} on "
                f"{state['world_size']} process(es). Change these at the end of an epoch."
            )
        if self.chunk and not (same_layout and state["world_size"] == self.runtime.world_size):
            log.warning("The batches are divided anew, so this one's hidden state starts afresh.")
            self.hidden = []
