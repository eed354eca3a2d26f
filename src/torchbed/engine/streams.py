"""A loader, a list of batches or an `IterableDataset` as this rank's batches.

Its position counts the source's batches.
"""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from torchbed.engine import rng
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch
from torchbed.engine.callback import Stateful
from torchbed.engine.data import Data
from torchbed.engine.order import spread
from torchbed.engine.runtime import Runtime
from torchbed.utils import signals
from torchbed.utils.errors import UsageError, say_once, warn_once
from torchbed.utils.nested import nodes


class StreamFeed(Feed):
    """If the source isn't sharded, all ranks read all of it, and each keeps its share."""

    def __init__(self, split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        super().__init__(split, data, runtime, options)
        self.of_samples = isinstance(split, IterableDataset)  # Any other yields ready batches.
        self.drop_last = self.drop_last and self.of_samples
        self.is_sharded = is_sharded(split, data, runtime, options)
        self.takes_all = self.is_sharded or (options.training and "replicates" in options.kept)
        # The ranks take ready batches in turns. In training, one turn of each makes a batch.
        self.turns = 1 if self.of_samples or self.takes_all else runtime.world_size
        self.loader_batch = getattr(getattr(split, "batch_sampler", None), "batch_size", None)
        items = data.batch_size if self.of_samples else 1
        if self.is_sharded:
            items = len(self.own_share(range(items))) or 1
        # Ranks that divide one source must shuffle it alike.
        has_own_seeds = options.training and self.takes_all and not self.of_samples
        self.reader = Reader(split, items, options, runtime.rank if has_own_seeds else 0)
        self._describe()

    def measure(self, epoch: int = 0) -> None:
        batches = None
        with suppress(TypeError):  # It need not have a length.
            rounded = math.floor if self.drop_last else math.ceil
            batches = rounded(len(self.split) / self.reader.group_size)
        own = batches
        if batches is not None:
            (batches,) = self.runtime.all_reduce_max(batches)
        batches, limit = self.apply_limit(batches), self.options.limit
        self.reader.limit = None if limit == 1 and isinstance(limit, float) else batches
        if self.options.spreads_limit and self.reader.limit:
            self._spread(self.reader.limit, own)
        is_estimate = isinstance(getattr(self.split, "dataset", self.split), IterableDataset)
        self.end = self.reader.limit if is_estimate else batches
        is_joined = batches and self.options.training
        self.length = math.ceil((batches or 0) / self.turns) if is_joined else batches
        self.loader_samples = None
        with suppress(AttributeError, TypeError):
            self.loader_samples = len(self.split.batch_sampler.sampler)

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        make = self._collate_share if self.of_samples else self._take_ready_batch
        batches = self.reader.read(epoch, position, make)
        return self._join_turns(batches) if self.options.training and self.turns > 1 else batches

    def first_batch(self) -> Any:
        if not (items := first_items(self.split, 2 if self.of_samples else 1)):
            return None
        with rng.isolated(0):
            return (self.collate or default_collate)(items) if self.of_samples else items[0]

    def fix_order(self) -> dict[int, Any]:
        """Has a loader of a `Dataset` keep one order. Returns its batches' indices by position."""
        loader = self.split
        if not is_loader_of_set(loader):
            return {}
        batches = _index_batches(loader, self.options.seed)
        self.reader.source = _with_index_batches(loader, batches)
        return dict(enumerate(batches, 1))

    def _spread(self, limit: int, batches: int | None) -> None:
        """Has the reader take so many of the split's `batches`, from all over it."""
        split, reader, name = self.split, self.reader, self.options.name
        reader.source, reader.chosen = split, None
        if batches is None:
            warn_once(
                f"data.{name} has no length, so trainer.limit_{name}_batches scores only its "
                "start. If it is sorted, shuffle it, or give it a __len__."
            )
        elif limit >= batches:
            return
        elif getattr(split, "batch_size", None) and is_loader_of_set(split):
            # It takes single samples, since each batch of a sorted set holds one class.
            indices, size = list(chain(*_index_batches(split, seed=0))), split.batch_size
            chosen = [indices[n] for n in spread(range(limit * size), limit * size, len(indices))]
            pieces = [chosen[start : start + size] for start in range(0, len(chosen), size)]
            reader.source = _with_index_batches(split, pieces)
        else:
            wanted = limit * reader.group_size
            reader.chosen = set(spread(range(wanted), wanted, len(split)))

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reader.load_state_dict(state)

    def _collate_share(self, samples: list[Any], position: int, seed: int) -> MicroBatch:
        own, full = range(len(samples)), self.reader.group_size
        own = own if self.is_sharded else self.own_share(own)
        if not own or (self.drop_last and len(samples) < full):
            return MicroBatch(None, 0, position)
        if len(samples) < min(self.options.smallest, full):
            return _leave_out_lone_sample(position)
        if self.collate:
            rng.seed_everything(rng.derive(seed, self.runtime.rank), rng.CPU)
        batch = (self.collate or default_collate)(samples[own.start : own.stop])
        return self.micro_batch(batch, len(own), position, exact=not self.collate)

    def _take_ready_batch(self, items: list[Any], position: int, seed: int) -> MicroBatch:
        is_others_turn = self.turns > 1 and (position - 1) % self.turns != self.runtime.rank
        if is_others_turn and not self.options.training:
            return MicroBatch(None, 0, position)
        given = self.loader_batch if self.loader_samples else None
        if given and self.loader_samples:  # The last batch may be short.
            given = min(given, self.loader_samples - (position - 1) * given)
        exact = bool(given) and self.split.collate_fn is default_collate
        micro_batch = self.micro_batch(items[0], given, position, exact)
        if micro_batch.size == 1 and 1 < self.options.smallest <= (self.loader_batch or 0):
            return _leave_out_lone_sample(position)
        return micro_batch

    def _join_turns(
        self, batches: Generator[MicroBatch, None, None]
    ) -> Generator[MicroBatch, None, None]:
        with closing(batches):
            while turns := list(islice(batches, self.turns)):
                rank = self.runtime.rank
                own = turns[rank] if rank < len(turns) else MicroBatch(None, 0, 0)
                yield MicroBatch(own.batch, own.size, turns[-1].position)

    def _describe(self) -> None:
        name, data = self.options.name, self.data
        if isinstance(self.split, list | tuple) and name in ("train", "val", "test"):
            say_once(
                f"data.{name} is a list, so each entry is taken as a ready batch, with its samples "
                "along the first dimension. To have samples batched, pass a Dataset."
            )
        if not self.options.training:
            return
        if self.turns > 1:
            samples = f", or {self.turns * self.loader_batch} samples" if self.loader_batch else ""
            say_once(
                f"Each process takes one of every {self.turns} batches of data.train, so the "
                f"global batch is {self.turns} of them{samples}."
            )
        drops_last = self.of_samples or getattr(self.split, "drop_last", False)
        for key, is_ignored in (
            ("sample_weights", data.sample_weights is not None),
            ("batch_sampler", data.batch_sampler is not None),
            ("train_collate_fn", data.train_collate_fn and not self.of_samples),
            ("drop_last", data.drop_last and not drops_last),
        ):
            if is_ignored:
                warn_once(f"data.{key} has no effect on this data.train. Pass a map-style Dataset.")


class Reader(Stateful):
    """Reads the source's items in groups, each with a seed that depends only on its position.

    It resumes through the source's own state. A source without one is replayed.
    """

    def __init__(self, source: Any, group_size: int, options: FeedOptions, rank: int) -> None:
        self.source, self.group_size, self.options, self.rank = source, group_size, options, rank
        self.limit: int | None = None  # in groups
        self.chosen: set[int] | None = None  # the places of the only items to keep
        self.is_stateful = has_state(source)
        self._saved: dict[str, Any] | None = None  # The next pass starts from this state.
        self._may_be_spent = False  # A restored state may be that of a pass which had ended.
        # These describe the latest pass.
        self._is_open = self._has_started = self._has_ended = False
        self._generators_at_start: list[torch.Tensor] = []
        self._state_at_limit: dict[str, Any] | None = None

    def read(
        self, epoch: int, position: int, make: Callable[[list[Any], int, int], MicroBatch]
    ) -> Generator[MicroBatch, None, None]:
        """Yields `make(items, position, seed)` for each group after `position`."""
        if position and not (self._saved and self._saved["open"]):
            return  # The source had ended, on this rank at least.
        saved, self._saved, start = self._saved, None, 0
        if saved and saved["source"] is not None:
            self._restore(saved)
            start = saved.get("start", position) if position else 0
        with nullcontext() if self.options.training else _rewinding(self.source):
            items = self._open(epoch, start)
            if chosen := self.chosen:
                items = (item for place, item in enumerate(items) if place in chosen)
            self._is_open = True
            if isinstance(self.source, list | tuple):  # Nothing in it draws random numbers.
                for done, item in enumerate(islice(items, position, self.limit), position + 1):
                    yield make([item], done, 0)
            else:
                yield from islice(self._groups(items, epoch, start, make), position - start, None)
        self._is_open = False

    def _groups(
        self, items: Iterator[Any], epoch: int, start: int, make: Callable[..., MicroBatch]
    ) -> Iterator[MicroBatch]:
        for done in count(start) if self.limit is None else range(start, self.limit):
            if self.is_stateful and self.options.training and done and done + 1 == self.limit:
                # After a pass that the limit has cut, some sources go on and others start anew.
                # A resumed run reads this last group again, which leaves either kind as it was.
                state = {"source": copy.deepcopy(self.source.state_dict()), "generators": []}
                self._state_at_limit = state | {"open": False, "start": done, "cut_epoch": epoch}
            with rng.isolated(seed := self._seed(epoch, done)):
                group = list(islice(items, self.group_size))
                self._has_ended = len(group) < self.group_size
                self._may_be_spent = self._may_be_spent and self._has_ended
                if not group:
                    self._state_at_limit = None
                    return
                micro_batch = make(group, done + 1, seed)
            yield micro_batch

    def _open(self, epoch: int, start: int) -> Iterator[Any]:
        """Starts a pass. After a restore, the source has given `start` groups of it already."""
        source = self.source
        set_epoch(source, epoch)
        self._has_started, self._has_ended, self._state_at_limit = True, False, None
        self._generators_at_start = [each.get_state() for each in self._generators()]
        if self.options.training and not hasattr(source, "load_state_dict"):
            source = with_fresh_workers(source)  # Others would carry one epoch into the next.
        with rng.isolated(self._seed(epoch)):
            with signals.shielded():
                iterator = iter(source)
            # A sampler draws at the first item, but when it is restored, in iter().
            first = [] if start else list(islice(iterator, 1))
        if self._may_be_spent and not (start or first):
            self._may_be_spent = False
            return self._open(epoch, start)
        if self.options.training and isinstance(source, DataLoader) and not self.is_stateful:
            # torchdata's loader also saves a state that the stream keeps in its iterator.
            states = nodes(source.state_dict() if hasattr(source, "state_dict") else {})
            self.is_stateful = any(x.get("dataset_iter_state") is not None for _, x in states)
        return chain(first, iterator)

    def state_dict(self) -> dict[str, Any]:
        if state := self._saved or self._state_at_limit:
            return state
        with rng.isolated(0), signals.shielded():
            source = self.source.state_dict() if self.is_stateful else None
        is_open, present = self._is_open and not self._has_ended, self._generators()
        return {
            "source": source,
            "generators": self._generators_at_start
            if is_open
            else [x.get_state() for x in present],
            "open": is_open,
            "read": self._has_started,
            "has_ended": self._has_ended,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_stateful = self.is_stateful or state["source"] is not None
        # This can't wait, since the next epoch's loader may be a new one with the same generator.
        for generator, saved in zip(self._generators(), state["generators"], strict=False):
            generator.set_state(saved)
        self._saved = state

    def _restore(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(copy.deepcopy(state["source"]))
        self._may_be_spent = True
        if "cut_epoch" in state:
            epoch, start = state["cut_epoch"], state["start"]
            items = self._open(epoch, start)
            with rng.isolated(self._seed(epoch, start)):
                self._may_be_spent = len(list(islice(items, self.group_size))) < self.group_size
        elif not state["open"]:
            with rng.isolated(0), signals.shielded():
                if self.limit and state["read"] and not state.get("has_ended"):
                    next(iter(self.source), None)  # This ends the pass that the limit has cut.
                else:
                    self.source.state_dict()  # torchdata restores only now, and draws as it does.

    def _generators(self) -> list[torch.Generator]:
        return [] if self.is_stateful else _generators_of(self.source)

    def _seed(self, *place: int) -> int:
        return rng.derive(self.options.seed, self.options.name, self.rank, *place)


def is_map_style(split: Any) -> bool:
    indexed = hasattr(split, "__getitem__") and hasattr(split, "__len__")
    return indexed and not isinstance(split, list | tuple | IterableDataset)


def is_loader_of_set(split: Any) -> bool:
    return isinstance(split, DataLoader) and is_map_style(split.dataset)


def is_sharded(split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> bool:
    """Whether each rank's source holds a share of its own. The trainer doesn't guess that."""
    if runtime.world_size == 1:
        return False
    name = options.name
    if sources := getattr(split, "zipped_sources", None):
        if len(found := {is_sharded(x, data, runtime, options) for x in sources.values()}) > 1:
            raise UsageError(
                f"Give a DistributedSampler to all loaders of data.{name}, or to none."
            )
        return found.pop()
    for sampler in _parts_of(split):
        if isinstance(sampler, DistributedSampler):
            if not options.training and sampler.total_size != len(sampler.dataset):  # type: ignore[arg-type]
                raise UsageError(
                    f"The DistributedSampler of data.{name} repeats or drops samples, which would "
                    "change the scores. Pass the Dataset, or a loader without that sampler."
                )
            return True
    sharded = options.kept.get("sharded") if data.sharded is None else data.sharded
    if sharded is None:
        raise UsageError(
            f"On several processes, data.{name} needs data.sharded: false if each process reads "
            "the same samples in the same order, true if each reads its own share, or a list of "
            "the splits that do, such as [train]."
        )
    return sharded if isinstance(sharded, bool) else name in sharded


def set_epoch(source: Any, epoch: int) -> None:
    for owner in _parts_of(source):
        if hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)


def has_state(source: Any) -> bool:
    """Whether it can resume through `load_state_dict`. A loader of a stream needs the stream's."""
    is_loader_of_stream = isinstance(source, DataLoader) and not is_map_style(source.dataset)
    parts = [source, source.dataset] if is_loader_of_stream else [source]
    return all(hasattr(part, "load_state_dict") for part in parts)


def first_items(source: Any, number: int) -> list[Any]:
    """Reads them in a pass of their own. It reads none where that would lose them for training."""
    if isinstance(source, Iterator) or hasattr(getattr(source, "dataset", source), "state_dict"):
        return []
    if isinstance(source, DataLoader) and hasattr(source, "state_dict"):
        size = source.batch_size or (None if source.batch_sampler is None else 1)
        source = DataLoader(source.dataset, size, collate_fn=source.collate_fn)
    if hasattr(source, "state_dict"):
        return []
    with rng.isolated(0), _rewinding(source):
        return list(islice(with_fresh_workers(source), number))


def with_fresh_workers(source: Any) -> Any:
    """A loader like this one, which neither uses nor leaves persistent workers."""
    if isinstance(source, DataLoader) and source.persistent_workers:
        source = copy.copy(source)
        vars(source)["persistent_workers"] = False  # A built loader refuses the assignment.
    return source


def _index_batches(loader: DataLoader[Any], seed: int) -> list[Any]:
    """What the loader asks its `Dataset` for, in one pass."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    with rng.isolated(seed), _rewinding(loader):
        return list(map(copy.copy, sampler))


def _with_index_batches(loader: DataLoader[Any], batches: list[Any]) -> DataLoader[Any]:
    key = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if has_state(loader):  # It may have begun a pass in its own order.
        loader = DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    loader = copy.copy(with_fresh_workers(loader))
    vars(loader).update({key: batches, "in_order": True})
    return loader


@contextmanager
def _rewinding(source: Any) -> Iterator[None]:
    """Leaves the source as it was. Its generator may be the training loader's too."""
    state = source.state_dict() if has_state(source) else None
    generators = [(each, each.get_state()) for each in _generators_of(source) if state is None]
    try:
        yield
    finally:
        for generator, before in generators:
            generator.set_state(before)
        if state is not None:
            source.load_state_dict(state)


def _parts_of(source: Any) -> list[Any]:
    """A loader with its data set and samplers, and None for those that it lacks."""
    if sources := getattr(source, "zipped_sources", None):
        return [part for each in sources.values() for part in _parts_of(each)]
    batch_sampler = getattr(source, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (source, batch_sampler))
    return [source, getattr(source, "dataset", None), batch_sampler, *samplers]


def _generators_of(source: Any) -> list[torch.Generator]:
    found = [getattr(owner, "generator", None) for owner in _parts_of(source)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _leave_out_lone_sample(position: int) -> MicroBatch:
    say_once("A training batch of one sample is left out, since BatchNorm needs two.")
    return MicroBatch(None, 0, position)
