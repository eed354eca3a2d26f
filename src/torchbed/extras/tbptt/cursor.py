"""Cuts each window of batches along time, into one window for each chunk."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchbed.engine.batches import MicroBatch, Window
from torchbed.engine.containers import is_plain_list, leaves, map_leaves
from torchbed.engine.cursor import Cursor
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)


class TimeChunkCursor(Cursor):
    """A checkpoint between two chunks points at their window, and counts those that are done."""

    _has_described = False

    def start_epoch(self, epoch: int) -> None:
        self.time_steps = self.runtime.settings.truncated_bptt_steps or 1
        self.chunks_done = 0  # of the present window
        self.hidden: list[Any] = []  # for each batch of that window
        self._before_window: dict[str, Any] = {}
        earlier = self.feed
        super().start_epoch(epoch)
        if self.feed is not earlier:
            batch = self.first_batch() if self.feed.length else None
            chunks = 0 if batch is None else len(cut_along_time(batch, self.time_steps))
            (self._chunks,) = self.runtime.all_reduce_max(chunks)
        # This is an estimate if the sequences differ in length.
        self.steps_per_epoch = (self.steps_per_epoch or 0) * self._chunks or None

    def read_window(self, batches: Iterator[MicroBatch]) -> Window:
        self._before_window = super().state_dict()
        return super().read_window(batches)

    def windows(self) -> Iterator[Window]:
        for window in super().windows():
            chunks, samples, is_last = self._cut(window), self.samples, self.exhausted
            if not self.chunks_done or len(self.hidden) != len(window):
                self.hidden = [None] * len(window)
            for chunk in chunks[min(self.chunks_done, len(chunks) - 1) :]:
                ends_window = chunk is chunks[-1]
                self.chunks_done = 0 if ends_window else self.chunks_done + 1
                self.samples, self.exhausted = samples * ends_window, is_last and ends_window
                if self.runtime.world_size > 1:
                    filled = sum(each.batch is not None for each in chunk)
                    self.runtime.status.announce(len(chunk), filled)
                yield chunk

    def state_dict(self) -> dict[str, Any]:
        if not self.chunks_done:
            return super().state_dict()
        devices = len(self.runtime.devices)
        own = {"chunk": self.chunks_done, "hidden": self.hidden, "devices": devices}
        return self._before_window | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.chunks_done = state.get("chunk", 0)
        self.hidden = self.runtime.move(state.get("hidden", []))
        then = state["world_size"], state.get("devices", 1), state["layout"]
        now = self.runtime.world_size, len(self.runtime.devices), self.layout()
        if self.chunks_done and then != now:
            log.warning("The batches are divided anew, so this one's hidden state starts afresh.")
            self.hidden = []

    def _cut(self, window: Window) -> list[Window]:
        """Batches with fewer chunks than the others are padded with empty ones."""
        steps = self.time_steps
        cuts = [[] if each.batch is None else cut_along_time(each.batch, steps) for each in window]
        (longest,) = self.runtime.all_reduce_max(max(1, *map(len, cuts)))
        if not self._has_described and cuts[0]:
            self._has_described = True
            _describe_cut(window[0].batch, cuts[0][0][0])
        cuts = [cut + [(None, 0)] * (longest - len(cut)) for cut in cuts]
        return [
            [
                MicroBatch(batch, whole.size and whole.size * length, whole.position)
                for whole, (batch, length) in zip(window, chunk, strict=True)
            ]
            for chunk in zip(*cuts, strict=True)
        ]


def cut_along_time(batch: Any, steps: int) -> list[tuple[Any, int]]:
    """Chunks with their lengths. Time is dimension 1, and the first sequence sets its length.

    Whatever has another length there, such as labels and static features, goes whole into
    each chunk.
    """
    length = next(filter(None, map(_time_length, leaves(batch))), None)
    if length is None:
        raise UsageError("trainer.truncated_bptt_steps needs batches shaped (batch, time, ...).")

    def cut(start: int) -> Any:
        def cut_leaf(leaf: Any) -> Any:
            if _time_length(leaf) != length:
                return leaf
            if isinstance(leaf, Tensor):
                return leaf[:, start : start + steps]
            return [sequence[start : start + steps] for sequence in leaf]

        return map_leaves(cut_leaf, batch)

    return [(cut(start), min(steps, length - start)) for start in range(0, length, steps)]


def _time_length(leaf: Any) -> int | None:
    if isinstance(leaf, Tensor):
        return leaf.shape[1] if leaf.ndim > 1 else None
    if is_plain_list(leaf) and leaf and all(isinstance(item, list | tuple) for item in leaf):
        return max(map(len, leaf))
    return None


def _describe_cut(batch: Any, chunk: Any) -> None:
    """Which tensors are sequences is told by their length alone, so the user should see it."""
    pairs = zip(leaves(batch), leaves(chunk), strict=True)
    shapes = [f"{tuple(a.shape)} to {tuple(b.shape)}" for a, b in pairs if hasattr(a, "shape")]
    log.info("Time chunks are cut along dimension 1: %s.", ", ".join(shapes))
