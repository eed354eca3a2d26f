"""For truncated backpropagation through time: cuts each window into chunks, one per update."""

import logging
from collections.abc import Iterator
from typing import Any

from torchbed.engine.containers import cut_along_time, leaves
from torchbed.engine.feeds.batches import MicroBatch
from torchbed.engine.feeds.cursor import Cursor

log = logging.getLogger(__name__)


class TimeChunkCursor(Cursor):
    """The position passes a window only with its last chunk."""

    _has_described = False

    def start_epoch(self, epoch: int) -> None:
        self.time_steps = self.runtime.settings.truncated_bptt_steps or 1
        self.chunks_done = 0  # of the next window
        self.hidden: list[Any] = []  # for each batch of that window
        self._feed_before_window: dict[str, Any] = {}
        super().start_epoch(epoch)

    def windows(self) -> Iterator[list[MicroBatch]]:
        for window, is_last in self._read_windows():
            chunks = self._cut(window)
            if not self.chunks_done or len(self.hidden) != len(window):
                self.hidden = [None] * len(window)
            for chunk in chunks[min(self.chunks_done, len(chunks) - 1) :]:
                self.chunks_done += 1
                self.samples = sum(each.size for each in window) if chunk is chunks[-1] else 0
                if chunk is chunks[-1]:
                    self.position, self.exhausted = window[-1].position, is_last
                    self.chunks_done = 0
                self._announce(chunk)
                yield chunk
        self._end_epoch()

    def _open_feed(self, split: Any) -> None:
        super()._open_feed(split)
        # Only now: a peek would send a used feed back into an epoch that a limit had cut short.
        batch = self.first_batch() if self.feed.length else None
        chunks = 1 if batch is None else len(cut_along_time(batch, self.time_steps))
        (self.updates_per_window,) = self.runtime.all_reduce_max(chunks)

    def _next_window(self, batches: Iterator[MicroBatch]) -> list[MicroBatch]:
        self._feed_before_window = self.feed.state_dict()
        return super()._next_window(batches)

    def _cut(self, window: list[MicroBatch]) -> list[list[MicroBatch]]:
        """One window for each chunk. Batches with fewer chunks are padded with empty ones."""
        cuts = [cut_along_time(each.batch, self.time_steps) if each.size else [] for each in window]
        (longest,) = self.runtime.all_reduce_max(max(1, *map(len, cuts)))
        if not self._has_described and cuts[0]:
            self._has_described = True
            _describe_cut(window[0].batch, cuts[0][0][0])
        cuts = [cut + [(None, 0)] * (longest - len(cut)) for cut in cuts]
        return [
            [
                MicroBatch(batch, whole.size * length, whole.position, whole.is_guessed)
                for whole, (batch, length) in zip(window, chunk, strict=True)
            ]
            for chunk in zip(*cuts, strict=True)
        ]

    def _feed_state(self) -> dict[str, Any]:
        return self._feed_before_window if self.chunks_done else self.feed.state_dict()

    def state_dict(self) -> dict[str, Any]:
        hidden = self.hidden if self.chunks_done else []
        own = {"chunk": self.chunks_done, "hidden": hidden, "devices": len(self.runtime.devices)}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.chunks_done, self.hidden = state["chunk"], self.runtime.move(state["hidden"])
        then = state["world_size"], state.get("devices", 1)
        same_ranks = then == (self.runtime.world_size, len(self.runtime.devices))
        if self.chunks_done and not (same_ranks and state["layout"] == self._layout()):
            log.warning("The batches are divided anew, so this one's hidden state starts afresh.")
            self.hidden = []


def _describe_cut(batch: Any, chunk: Any) -> None:
    """Which tensors are sequences is told by their length alone, so the user should see it."""
    pairs = zip(leaves(batch), leaves(chunk), strict=True)
    shapes = [f"{tuple(a.shape)} to {tuple(b.shape)}" for a, b in pairs if hasattr(a, "shape")]
    log.info("Time chunks are cut along dimension 1: %s.", ", ".join(shapes))
