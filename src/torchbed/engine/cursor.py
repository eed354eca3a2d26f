"""Chooses each split's feed, and keeps the position in the training data."""

import copy
import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm  # BatchNorm has no public base class.

from torchbed import extras
from torchbed.engine import rng, streams
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch, Window
from torchbed.engine.callback import Stateful
from torchbed.engine.combined import combined_feed, is_dict_of_sets
from torchbed.engine.containers import leaves
from torchbed.engine.data import Data, overrides
from torchbed.engine.datasets import dataset_feed
from torchbed.engine.runtime import Runtime
from torchbed.engine.states import outline
from torchbed.engine.strategy import Strategy
from torchbed.utils.errors import UsageError


class Cursor(Stateful):
    """Yields the batches of each update.

    It moves before it yields, so a checkpoint after an update points at the next one's batches.
    """

    def __init__(self, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        self.data, self.runtime, self.options = data, runtime, options
        self.window_size = runtime.settings.accumulate_grad_batches
        self.samples = 0  # this rank's, in the window that was yielded last
        self.feed = Feed(None, data, runtime, options)  # It stands in until there is data.
        self.awaits_data = data.train is None and overrides(data, "start_epoch")
        # These tell a resumed run that it lacks a split which was made during the training.
        self._first_train, self._was_replaced = data.train, False

    def start_epoch(self, epoch: int) -> None:
        settings = self.runtime.settings
        self.epoch, self._data_epoch = epoch, 0 if settings.overfit_batches else epoch
        self.position = 0  # in the feed, after the last window
        self.exhausted = self._had_samples = False
        with rng.isolated(rng.derive(self.options.seed, "split", epoch)):
            split = None if self.awaits_data else self.data.train_split(self._data_epoch)
        if split is not None:
            arguments = self.data, self.runtime, self.options, self.feed, self._data_epoch
            self.feed = make_feed(split, *arguments)
            if self.feed.is_stream and settings.sync_batchnorm:
                raise UsageError("trainer.sync_batchnorm needs a map-style Dataset as data.train.")
            is_made = self.data.train is not self._first_train
            if is_made and self.runtime.world_size > 1 and not self.feed.is_stream:
                tensors = [each for each in leaves(self.first_batch()) if isinstance(each, Tensor)]
                self.feed.refuse_unlike_ranks(repr(outline(tensors)))
        elif self.feed.split is not None or not overrides(self.data, "start_epoch"):
            raise _no_training_data()
        self.steps_per_epoch = self.feed.length and math.ceil(self.feed.length / self.window_size)

    def windows(self) -> Iterator[Window]:
        """Yields the rest of the epoch's windows, less those in which no rank has a sample."""
        self._refuse_missing_data()
        batches = self.feed.batches(self._data_epoch, self.position)
        while True:
            window = self.read_window(batches)
            filled = self.samples = 0
            for micro_batch in window:
                filled += micro_batch.batch is not None
                self.samples += micro_batch.size or 0
            has_samples = filled > 0 or not self.feed.is_stream
            if self.runtime.world_size > 1:
                self.runtime.status.announce(len(window), filled)
                if self.feed.is_stream:  # A rank whose stream has ended gets empty batches.
                    longest, has_samples = self.runtime.status.longest_window(self.window_size)
                    empty = MicroBatch(None, 0, self.position + longest)
                    window += [empty] * (longest - len(window))
            if not window:
                break
            self.position = window[-1].position
            self.exhausted = len(window) < self.window_size or self.position == self.feed.end
            if self.exhausted and next(batches, None):
                raise UsageError("data.train gives more batches than its len() says.")
            if has_samples:
                self._had_samples = True
                yield window
        self._check_epoch()
        self.exhausted = True

    def read_window(self, batches: Iterator[MicroBatch]) -> Window:
        return list(islice(batches, self.window_size))

    def first_batch(self) -> Any:
        return self.feed.first_batch()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "exhausted": self.exhausted,
            "feed": None if self.awaits_data else self.feed.state_dict(),
            "replaced": self._was_replaced or self.data.train is not self._first_train,
            "layout": self.layout(),
            "world_size": self.runtime.world_size,
            "kept": dict(self.options.kept),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.awaits_data, self._was_replaced = state["feed"] is None, state.get("replaced", False)
        self.start_epoch(state["epoch"])
        self.position, self.exhausted = state["position"], state["exhausted"]
        self._had_samples = self.position > 0
        is_in_epoch = self.position and not self.exhausted
        if is_in_epoch:
            self._refuse_missing_data()
        if state["layout"] == self.layout():
            if state["feed"]:
                self.feed.load_state_dict(state["feed"])
        elif self.feed.needs_layout and is_in_epoch:
            was_sharded = "sharded" if state["layout"]["shards"] > 1 else "not sharded"
            raise UsageError(
                "In mid-epoch, a loader, a stream or a batch sampler resumes only as it was "
                f"saved: {was_sharded}, with data.batch_size={state['layout']['batch_size']} on "
                f"{state['world_size']} process(es). Change these at the end of an epoch."
            )

    def layout(self) -> dict[str, Any]:
        """What a position in a stream depends on."""
        shards = self.runtime.world_size if self.feed.is_sharded else 1
        return {"batch_size": self.data.batch_size, "shards": shards}

    def _refuse_missing_data(self) -> None:
        if self._was_replaced and self.data.train is self._first_train:
            raise UsageError(
                "The run had replaced data.train, and resuming has not brought that data back. "
                "Keep it in the Data's state_dict and set it in load_state_dict, or set it in a "
                "callback's on_setup."
            )
        self._was_replaced = False
        if self.feed.split is None:
            raise _no_training_data()

    def _check_epoch(self) -> None:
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


def make_cursor(strategy: Strategy, data: Data, saved: Mapping[str, Any] | None) -> Cursor:
    """A cursor at the start of the first epoch. `saved` is the checkpoint that will be loaded."""
    task, settings = strategy.task, strategy.settings
    has_state = overrides(data, "state_dict") and overrides(data, "load_state_dict")
    if overrides(data, "start_epoch") and not has_state:
        raise UsageError(
            f"{type(data).__name__} has a start_epoch, so it needs a state_dict and a "
            "load_state_dict that keep what it makes. A run that resumes doesn't make it again."
        )
    options = FeedOptions(
        "train",
        strategy.seed,
        limit=settings.overfit_batches
        or settings.limit_train_batches
        or 1,  # With 0, none is read.
        training=True,
        shuffle=data.shuffle,
        smallest=2 if any(isinstance(part, _BatchNorm) for part in task.modules()) else 1,
        batch_size_of=task.batch_size,
        kept=saved["ranks"][0]["cursor"]["kept"] if saved else {},
    )
    cursor = extras.wrap("wrap_cursor", Cursor(data, strategy.runtime, options))
    cursor.start_epoch(0)
    strategy.cleanup.callback(lambda: cursor.feed.close())
    return cursor


def make_feed(
    split: Any,
    data: Data,
    runtime: Runtime,
    options: FeedOptions,
    earlier: Feed | None = None,
    epoch: int = 0,
) -> Feed:
    """Returns the `earlier` feed if that reads the same split."""
    is_dict = is_dict_of_sets(split)  # Its sets may have been replaced, so it gets a new feed.
    if earlier and earlier.split is split and not is_dict:
        feed = earlier
    else:
        if earlier:
            earlier.close()
        make: Any = dataset_feed if streams.is_map_style(split) else streams.StreamFeed
        feed = (combined_feed if is_dict else make)(split, data, runtime, options)
        must_repeat = options.training and runtime.settings.overfit_batches
        if must_repeat and feed.is_stream and not isinstance(split, list | tuple):
            feed = RecordedFeed(feed)
    feed.measure(epoch)
    return feed


def _no_training_data() -> UsageError:
    return UsageError(
        "There is no training data. Set data.train, or make it in the Data's start_epoch."
    )


class RecordedFeed(Feed):
    """For `overfit_batches`: it keeps a stream's first epoch in memory, and repeats it."""

    def __init__(self, feed: Feed) -> None:
        super().__init__(feed.split, feed.data, feed.runtime, feed.options)
        feed.measure()
        self.is_sharded = feed.is_sharded
        self.recorded = [copy.deepcopy(each) for each in feed.batches(0)]
        for position, micro_batch in enumerate(self.recorded, 1):
            micro_batch.position = position
        self.length = self.end = self.runtime.all_reduce_max(len(self.recorded))[0]

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        yield from map(copy.deepcopy, self.recorded[position:])  # The task may change a batch.

    def first_batch(self) -> Any:
        return next((each.batch for each in self.batches(0) if each.batch is not None), None)


def read_whole_split(
    split: Any, data: Data, runtime: Runtime, seed: int
) -> Generator[Any, None, None]:
    """`context.batches`: all of a split's batches on every rank, in order and without a limit."""
    name = split if isinstance(split, str) else "split"
    if name == "train":
        split = data.train_split(0) if data.train is None else data.train
    elif isinstance(split, str):
        split = getattr(data, name) if name in ("val", "test") else None
    if split is None or isinstance(split, Mapping):
        raise UsageError(
            f"context.batches({name!r}): the data has no single split of that name. Pass "
            '"train", "val", "test", or a split itself, such as context.data.val["NAME"].'
        )
    if not can_read_alone(split, data, runtime, name):
        raise UsageError(
            f"context.batches({name!r}) can't read a stream that is in use or is sharded. "
            "Pass it a Dataset."
        )
    return read_alone(split, data, runtime, FeedOptions(f"{name}, whole", seed))


def can_read_alone(split: Any, data: Data, runtime: Runtime, name: str) -> bool:
    """Whether one rank can read all of the split, without disturbing the training."""
    if is_dict_of_sets(split):
        return all(can_read_alone(each, data, runtime, name) for each in split.values())
    if streams.is_map_style(split):
        return True
    starts_anew = isinstance(split, list | tuple) or streams.is_loader_of_set(split)
    if name == "train" and (streams.has_state(split) or not starts_anew):
        return False
    return not streams.is_sharded(split, data, runtime, FeedOptions(name, 0, training=True))


def read_alone(
    split: Any, data: Data, runtime: Runtime, options: FeedOptions
) -> Generator[Any, None, None]:
    """Yields the batches on the device, as if no other rank were there."""
    if not streams.is_map_style(split):
        split, options = streams.with_fresh_workers(split), options._replace(training=False)
    with (
        closing(make_feed(split, data, runtime.alone(), options)) as feed,
        closing(feed.batches(0)) as batches,
    ):
        yield from (runtime.move(each.batch) for each in batches if each.batch is not None)
