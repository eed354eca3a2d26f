"""A dict of training sets, whose batches arrive together as a dict.

One set leads: its end is the epoch's. The others follow it, and start anew when they run out.
"""

from collections.abc import Generator, Iterator, Mapping
from operator import length_hint
from typing import Any

from torch.utils.data import IterableDataset

from torchbed.engine import order
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch
from torchbed.engine.data import Data
from torchbed.engine.datasets import DatasetFeed, dataset_feed
from torchbed.engine.runtime import Runtime
from torchbed.engine.streams import StreamFeed, has_state, is_map_style, with_fresh_workers
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import Positive, check_value


def is_dict_of_sets(split: Any) -> bool:
    return isinstance(split, Mapping) and all(isinstance(name, str) for name in split)


def combined_feed(
    sets: Mapping[str, Any], data: Data, runtime: Runtime, options: FeedOptions
) -> Feed:
    for name in filter(None, [data.ends_epoch, *(data.batch_factors or ())]):
        if name not in sets:
            raise UsageError(f"data.train has no set {name}. {suggest(name, list(sets))}")
    lengths = {length_hint(each, -1) for each in sets.values()}
    if not data.ends_epoch and (len(lengths) != 1 or -1 in lengths):
        raise UsageError(
            "The sets of data.train may differ in length, so say which one ends the epoch: "
            f"data.ends_epoch={' or '.join(sets)}. The others start anew when they run out."
        )
    leader = data.ends_epoch or next(iter(sets))
    if all(map(is_map_style, sets.values())):
        return CombinedFeed(sets, leader, data, runtime, options)
    if data.batch_factors or not all(map(_is_replayable_loader, sets.values())):
        raise UsageError(
            "A dict as data.train must hold only Datasets, or only loaders that start anew at "
            "each pass and keep no state_dict. data.batch_factors is for Datasets. Combine other "
            "sources in an iterable of your own."
        )
    feed = StreamFeed(Zipped(sets, leader), data, runtime, options)
    feed.counted_entry = leader
    return feed


class CombinedFeed(Feed):
    """Combines `Dataset`s. Its position is the leader's, from which the others' places follow."""

    is_stream = False

    def __init__(
        self,
        sets: Mapping[str, Any],
        leader: str,
        data: Data,
        runtime: Runtime,
        options: FeedOptions,
    ) -> None:
        super().__init__(sets, data, runtime, options)
        options = options._replace(batch_size_of=None)  # The task counts the whole dict.
        factors = data.batch_factors or {}
        if factors.get(leader, 1) != 1:
            raise UsageError(f"{leader} ends the epoch, so data.batch_size is its batch size.")
        self.leader = dataset_feed(sets[leader], data, runtime, options)
        self.feeds = dict.fromkeys(sets, self.leader)
        for name in sets.keys() - {leader}:
            check_value(f"data.batch_factors.{name}", factor := factors.get(name, 1), Positive)
            own = options._replace(name=f"{options.name}.{name}")
            self.feeds[name] = FollowerFeed(sets[name], own, self.leader, factor)
        self.needs_layout = self.leader.needs_layout

    def measure(self, epoch: int = 0) -> None:
        for feed in self.feeds.values():
            feed.measure(epoch)
        self.length, self.end = self.leader.length, self.leader.end

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        others = {
            n: x.batches(epoch, position) for n, x in self.feeds.items() if x is not self.leader
        }
        for lead in self.leader.batches(epoch, position):
            batch = {n: (next(others[n]) if n in others else lead).batch for n in self.feeds}
            is_whole = all(each is not None for each in batch.values())
            yield self.micro_batch(
                batch if is_whole else None, lead.size, lead.position, exact=True
            )

    def first_batch(self) -> Any:
        return {name: feed.first_batch() for name, feed in self.feeds.items()}

    def close(self) -> None:
        for feed in self.feeds.values():
            feed.close()


class FollowerFeed(DatasetFeed):
    """Gives `factor` samples for each of the leader's, on every rank and in every batch.

    So the leader's count weighs both sets' means exactly. Its passes run on across the epochs,
    and so reach all of a set that is longer than the leader.
    """

    def __init__(self, split: Any, options: FeedOptions, leader: DatasetFeed, factor: int) -> None:
        super().__init__(split, leader.data, leader.runtime, options)
        self.leader, self.factor = leader, factor

    def measure(self, epoch: int = 0) -> None:
        self.refuse_unlike_ranks(len(self.split))

    def order(self, epoch: int) -> order.Order:
        taken = epoch * self.leader.end * self.factor
        return order.EndlessOrder(super().order, len(self.split), taken)

    def shares(self, position: int) -> Iterator[tuple[range, int]]:
        for own, stop in self.leader.shares(position):
            yield range(own.start * self.factor, own.stop * self.factor), stop


class Zipped:
    """Combines loaders into one stream of ready batches. All start anew in each epoch."""

    def __init__(self, sets: Mapping[str, Any], leader: str) -> None:
        self.zipped_sources, self.leader = dict(sets), leader  # `streams.py` looks into them.
        # With these, a batch is counted as the leader's own would be.
        self.batch_sampler = getattr(sets[leader], "batch_sampler", None)
        self.collate_fn = getattr(sets[leader], "collate_fn", None)

    def __len__(self) -> int:
        return len(self.zipped_sources[self.leader])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        sources = {name: with_fresh_workers(x) for name, x in self.zipped_sources.items()}
        others = {name: _endless(name, x) for name, x in sources.items() if name != self.leader}
        for batch in sources[self.leader]:
            yield {name: next(others[name]) if name in others else batch for name in sources}


def _endless(name: str, loader: Any) -> Iterator[Any]:
    while True:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            raise UsageError(f"data.train.{name} gave no batch. It must not be empty.")


def _is_replayable_loader(source: Any) -> bool:
    is_loader = not (is_map_style(source) or isinstance(source, IterableDataset | Iterator))
    return is_loader and not has_state(source)
