"""A user's loader or iterable data set as this rank's batches."""

import logging
import math
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from torchbed.engine import rng
from torchbed.engine.containers import batch_size
from torchbed.engine.contracts import Data, Stateful
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import FeedOptions, MicroBatch, apply_limit, own_share
from torchbed.engine.feeds.datasets import DatasetFeed, is_map_style
from torchbed.engine.runtime import NO_CONTEXT, Runtime
from torchbed.utils import signals

log = logging.getLogger(__name__)


class StreamFeed(Stateful):
    """Its position counts batches. It resumes by the source's own state, else by replay."""

    def __init__(self, source: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        self.source, self.runtime, self.options = source, runtime, options
        self.collate = data.collate_fn or default_collate
        self.of_samples = isinstance(source, IterableDataset)  # else it yields whole batches
        self.stateful = iterables.has_state(source)
        # A stream that is the same on every rank is not sharded, and is divided here.
        self.is_sharded = runtime.world_size > 1 and not self._same_on_all_ranks(data.batch_size)
        self.items_per_batch = 1
        if self.of_samples:
            own_size = len(self._own(data.batch_size)) or 1
            self.items_per_batch = own_size if self.is_sharded else data.batch_size
        self._epoch_generators: list[Tensor] | None = None  # at the running epoch's start
        self._was_read = False
        self._saved: dict[str, Any] | None = None  # applied late: a peek would disturb it
        self.measure()

    def measure(self) -> None:
        """Sets `length`, in batches, and `end`, the last position if that is certain."""
        options, source = self.options, self.source
        self.length = apply_limit(self._count_batches(), options)
        is_unlimited = options.limit == 1 and isinstance(options.limit, float)
        self.max_batches = None if is_unlimited else self.length
        is_estimate = isinstance(getattr(source, "dataset", source), IterableDataset)
        self.end = self.max_batches if is_estimate else self.length

    def batches(self, epoch: int, position: int = 0) -> Iterator[MicroBatch]:
        if position and not (self._saved and self._saved["open"]):
            return  # this rank's stream ended before the others'
        if self._saved and self.stateful:
            self._restore(self._saved)
        self._saved, self._was_read = None, True
        source: Any = self.source
        for owner in iterables.parts_of(source):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)
        self._epoch_generators = self._generator_states()
        start = position if self.stateful else 0  # any other source is replayed
        stop = None if self.max_batches is None else max(self.max_batches - start, 0)
        with NO_CONTEXT if self.options.training else iterables.rewinding(source, self.stateful):
            items = islice(self._read(epoch, start), position - start, stop)
            for done, item in enumerate(items, position + 1):
                if self.of_samples:
                    yield MicroBatch(item[0], item[1], done)
                else:
                    yield self._from_ready_batch(item, done)
        self._epoch_generators = None

    def first_batch(self) -> Any:
        first = iterables.peek(self.source, 2 if self.of_samples else 1)
        if not first:
            return None
        return self.collate(first) if self.of_samples else first[0]

    def _read(self, epoch: int, start: int) -> Iterator[Any]:
        if isinstance(self.source, list | tuple):
            yield from self.source
            return
        # Ranks that may divide one stream must shuffle it alike.
        rank = self.runtime.rank if self.options.training and not self.of_samples else 0
        purpose = (self.options.seed, self.options.name, rank, epoch)
        if self.options.training and isinstance(self.source, DataLoader) and not self.stateful:
            # Persistent workers would carry one epoch into the next. No public call ends them.
            self.source._iterator = None
        with rng.isolated(rng.derive(*purpose)):
            with signals.shielded():
                iterator = iter(self.source)
            # A sampler draws at the first item, but when it is restored, in iter().
            first = [] if start else list(islice(iterator, 1))
        iterator = chain(first, iterator)
        for index in count(start):
            # Kept apart from the model's randomness, so that a replay draws the same.
            with rng.isolated(rng.derive(*purpose, index)):
                items = list(islice(iterator, self.items_per_batch))
                if not items:
                    return
                item = self._own_batch(items) if self.of_samples else items[0]
            yield item

    def _own_batch(self, samples: list[Any]) -> tuple[Any, int]:
        own = range(len(samples)) if self.is_sharded else self._own(len(samples))
        if not own or len(samples) < min(self.options.smallest, self.items_per_batch):
            return None, 0
        return self.collate(samples[own.start : own.stop]), len(own)

    def _from_ready_batch(self, batch: Any, position: int) -> MicroBatch:
        size, runtime = batch_size(batch), self.runtime
        if self.options.training:  # a loader's last batch may be too small for BatchNorm
            skip = size < self.options.smallest <= (getattr(self.source, "batch_size", None) or 0)
        else:  # ranks take turns
            skip = not self.is_sharded and (position - 1) % runtime.world_size != runtime.rank
        return MicroBatch(None, 0, position) if skip else MicroBatch(batch, size, position)

    def _own(self, size: int) -> range:
        return own_share(range(size), self.runtime, self.options)[0]

    def _count_batches(self) -> int | None:
        try:
            batches = math.ceil(len(self.source) / self.items_per_batch)
        except TypeError:
            return None
        return self.runtime.all_reduce_max(batches)[0]

    def _same_on_all_ranks(self, samples: int) -> bool:
        source: Any = self.source
        name = f"data.{self.options.name}"
        if isinstance(source, DataLoader) and is_map_style(source.dataset):
            samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
            if sharded := [each for each in samplers if isinstance(each, DistributedSampler)]:
                if not self.options.training and sharded[0].total_size != len(sharded[0].dataset):  # type: ignore[arg-type]
                    log.warning("%s: DistributedSampler miscounts samples. Pass the Dataset.", name)
                return False
        probe = iterables.peek(source, max(samples, 16) if self.of_samples else 1)
        fingerprints = self.runtime.all_gather_object(iterables.fingerprint(probe))
        same = bool(probe) and len(set(fingerprints)) == 1
        if same and self.options.training and not self.of_samples:
            log.warning(
                "%s is a loader that isn't sharded: every process trains on all of it. "
                "Pass its Dataset instead, or give it a DistributedSampler.",
                name,
            )
        return same

    def state_dict(self) -> dict[str, Any]:
        if self._saved:
            return self._saved
        with rng.isolated(0), signals.shielded():
            source = self.source.state_dict() if self.stateful else None
        is_open = self._epoch_generators is not None
        generators = self._epoch_generators if is_open else self._generator_states()
        return {"source": source, "generators": generators, "open": is_open, "read": self._was_read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # At once: the next epoch's loader may be a new one, with the same generator.
        generators = iterables.generators_of(self.source, self.stateful)
        for generator, saved in zip(generators, state["generators"], strict=False):
            generator.set_state(saved)
        self._saved = state

    def _generator_states(self) -> list[Tensor]:
        return [each.get_state() for each in iterables.generators_of(self.source, self.stateful)]

    def _restore(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        with rng.isolated(0), signals.shielded():
            if not state["open"] and state["read"] and self.max_batches is not None:
                next(iter(self.source), None)  # a limit cut that epoch: don't go on in its middle
            elif not state["open"]:
                self.source.state_dict()  # torchdata restores lazily, and draws when it does


Feed = DatasetFeed | StreamFeed


def make_feed(split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> Feed:
    kind = DatasetFeed if is_map_style(split) else StreamFeed
    return kind(split, data, runtime, options)
