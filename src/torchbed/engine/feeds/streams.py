"""A user's loader or iterable data set as this rank's batches."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from torchbed.engine import rng
from torchbed.engine.contracts import Data, Stateful
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import (
    FeedOptions,
    MicroBatch,
    apply_limit,
    own_collate,
    own_share,
)
from torchbed.engine.feeds.counting import count_samples
from torchbed.engine.feeds.reader import Reader
from torchbed.engine.feeds.sharding import is_sharded, known_sharding, warn_if_unalike
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import say_once, warn_once


class StreamFeed(Stateful):
    """Its position counts batches."""

    def __init__(self, source: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        self.source, self.runtime, self.options = source, runtime, options
        self.collate = own_collate(data, options)
        self.of_samples = isinstance(source, IterableDataset)  # else it yields whole batches
        self.drop_last = self.of_samples and options.name == "train" and data.drop_last
        # A stream that is the same on every rank is not sharded, and is divided here.
        self.is_sharded = is_sharded(source, data, runtime, options)
        self.reader = _make_reader(source, data, runtime, options, self.is_sharded)
        is_divided = runtime.world_size > 1 and (self.of_samples or not options.training)
        self._is_said_to_be_alike = is_divided and not self.is_sharded and data.sharded is not None
        early = data.train_reader if options.training else None
        if early and early.source is source and early.group_size == self.reader.group_size:
            self.reader, data.train_reader = early, None
        _say_how_it_is_taken(source, data, options)
        self.measure()

    def measure(self) -> None:
        """Sets `length`, in batches, and `end`, the last position if that is certain."""
        self.length = apply_limit(self._count_batches(), self.options)
        self.reader.limit = self.length if self.options.is_limited else None
        is_estimate = isinstance(getattr(self.source, "dataset", self.source), IterableDataset)
        self.end = self.reader.limit if is_estimate else self.length
        self._loader_batch, self._loader_samples = _loader_sizes(self.source)

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        collate = self._own_batch if self.of_samples else self._only_item
        with closing(self.reader.read(epoch, position, collate)) as items:
            for done, item in enumerate(items, position + 1):
                if self.of_samples:
                    yield item._replace(position=done)
                else:
                    yield self._from_ready_batch(item, done)

    def first_batch(self, epoch: int = 0) -> Any:
        first = self.reader.peek(epoch, 2 if self.of_samples else 1)
        if not first:
            return None
        with rng.isolated(0):
            return (self.collate or default_collate)(first) if self.of_samples else first[0]

    def _own_batch(self, samples: list[Any], seed: int) -> MicroBatch:
        self._check_alike(samples)
        own, size = range(len(samples)), self.reader.group_size
        if not self.is_sharded:
            own = own_share(own, self.runtime, self.options)
        if not own or (self.drop_last and len(samples) < size):
            return MicroBatch(None, 0, 0)
        if len(samples) < min(self.options.smallest, size):
            return _leave_out_lone_sample(0)
        if not self.collate:
            return MicroBatch(default_collate(samples[own.start : own.stop]), len(own), 0)
        # Anew, since the stream may have drawn for these samples earlier, when it was peeked at.
        rng.seed_everything(rng.derive(seed, self.runtime.rank), rng.CPU)
        batch = self.collate(samples[own.start : own.stop])
        return MicroBatch.counted(batch, len(own), 0)

    def _only_item(self, items: list[Any], seed: int) -> Any:
        self._check_alike(items)
        return items[0]

    def _check_alike(self, items: list[Any]) -> None:
        if self._is_said_to_be_alike:
            self._is_said_to_be_alike = False
            warn_if_unalike(items, self.runtime, self.options)

    def _from_ready_batch(self, batch: Any, position: int) -> MicroBatch:
        runtime, asked = self.runtime, self._loader_batch
        takes_turns = not (self.options.training or self.is_sharded)
        if takes_turns and (position - 1) % runtime.world_size != runtime.rank:
            return MicroBatch(None, 0, position)
        if asked and self._loader_samples:
            asked = min(asked, self._loader_samples - (position - 1) * asked)
        size, is_guessed = count_samples(batch, asked)
        if 0 < size < self.options.smallest <= (self._loader_batch or 0) and not is_guessed:
            return _leave_out_lone_sample(position)
        return MicroBatch(batch, size, position, is_guessed)

    def _count_batches(self) -> int | None:
        try:
            batches = len(self.source) / self.reader.group_size
        except TypeError:
            return None
        whole = math.floor(batches) if self.drop_last else math.ceil(batches)
        return self.runtime.all_reduce_max(whole)[0]

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reader.load_state_dict(state)


def open_reader(data: Data, runtime: Runtime, options: FeedOptions) -> Reader | None:
    """The reader that training will use, if that can be known before the data's `setup`."""
    if data.train is None or not iterables.is_stream(data.train):
        return None
    sharded = known_sharding(data.train, data, "train", runtime)
    return None if sharded is None else _make_reader(data.train, data, runtime, options, sharded)


def peek_at(data: Data, split: Any, items: int) -> list[Any]:
    """For `Data.setup`: a split's first items. Those of a training stream aren't read twice."""
    reader = data.train_reader
    is_its_source = reader and reader.source is split
    return reader.peek(0, items) if is_its_source else iterables.peek(split, items)


def _make_reader(
    source: Any, data: Data, runtime: Runtime, options: FeedOptions, sharded: bool
) -> Reader:
    size = data.batch_size if isinstance(source, IterableDataset) else 1
    if sharded:
        size = len(own_share(range(size), runtime, options)) or 1
    return Reader(source, size, options, runtime.rank)


def _loader_sizes(source: Any) -> tuple[int | None, int | None]:
    """How many samples a DataLoader hands its collate function at a time, and in all."""
    batches = source.batch_sampler if isinstance(source, DataLoader) else None
    size, samples = getattr(batches, "batch_size", None), None
    with suppress(AttributeError, TypeError):
        samples = len(batches.sampler)  # type: ignore[union-attr]
    return size, samples


def _leave_out_lone_sample(position: int) -> MicroBatch:
    say_once("A training batch of one sample is left out, since BatchNorm needs two.")
    return MicroBatch(None, 0, position)


def _say_how_it_is_taken(source: Any, data: Data, options: FeedOptions) -> None:
    key, of_samples = f"data.{options.name}", isinstance(source, IterableDataset)
    if isinstance(source, list | tuple) and options.name in ("train", "val", "test"):
        say_once(
            f"{key} is a list, so each entry is taken as a ready batch, with its samples along "
            "the first dimension. To have samples batched, pass a Dataset."
        )
    if not options.training:
        return
    is_ignored = {
        "sample_weights": data.sample_weights is not None,
        "train_collate_fn": data.train_collate_fn and not of_samples,
        "drop_last": data.drop_last and not (of_samples or getattr(source, "drop_last", False)),
    }
    for name in filter(is_ignored.get, is_ignored):
        warn_once(f"data.{name} has no effect on this data.train. Pass a map-style Dataset.")
