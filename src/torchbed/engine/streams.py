"""A user's loader or iterable data set as this rank's batches."""

import logging
import math
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from torchbed.engine import iterables, rng
from torchbed.engine.batches import DatasetFeed, Part, Plan, apply_limit, is_map_style, share
from torchbed.engine.containers import batch_size
from torchbed.engine.contracts import Data, Stateful
from torchbed.engine.runtime import NOTHING, Runtime
from torchbed.utils import signals

log = logging.getLogger(__name__)


def make_feed(split: Any, data: Data, runtime: Runtime, plan: Plan) -> "DatasetFeed | StreamFeed":
    return (DatasetFeed if is_map_style(split) else StreamFeed)(split, data, runtime, plan)


class StreamFeed(Stateful):
    """Its position counts batches. It resumes by the source's own state, else by replay."""

    def __init__(self, source: Any, data: Data, runtime: Runtime, plan: Plan) -> None:
        self.source, self.runtime, self.plan = source, runtime, plan
        self.collate = data.collate_fn or default_collate
        self.of_samples = isinstance(source, IterableDataset)
        self.stateful = iterables.has_state(source)
        # Whether every rank reads the same items, so that they are ours to divide.
        self.whole = runtime.world_size == 1 or self._same_on_all_ranks(data.batch_size)
        own_share = data.batch_size if self.whole else len(self._own(data.batch_size)) or 1
        self.per_batch = own_share if self.of_samples else 1
        self._open: list[Tensor] | None = None  # the generators at the running epoch's start
        self._was_read = False
        self._saved: dict[str, Any] | None = None  # applied late: a peek would disturb it
        self.measure()

    def measure(self) -> None:
        plan, source = self.plan, self.source
        self.length = apply_limit(self._count_batches(), plan)
        self.cap = None if plan.limit == 1 and isinstance(plan.limit, float) else self.length
        estimated = isinstance(getattr(source, "dataset", source), IterableDataset)
        self.end = self.cap if estimated else self.length

    def batches(self, epoch: int, position: int = 0) -> Iterator[Part]:
        if position and not (self._saved and self._saved["open"]):
            return  # this rank's stream ended before the others'
        if self._saved and self.stateful:
            self._restore(self._saved)
        self._saved, self._was_read = None, True
        source: Any = self.source
        for owner in iterables.parts_of(source):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)
        self._open = iterables.generator_states(source)
        start = position if self.stateful else 0
        stop = None if self.cap is None else max(self.cap - start, 0)
        with NOTHING if self.plan.training else iterables.rewinding(source):
            items = islice(self._read(epoch, start), position - start, stop)
            for done, item in enumerate(items, position + 1):
                yield Part(item[0], item[1], done) if self.of_samples else self._part(item, done)
        self._open = None

    def first_batch(self) -> Any:
        first = iterables.peek(self.source, 2 if self.of_samples else 1)
        return None if not first else self.collate(first) if self.of_samples else first[0]

    def _read(self, epoch: int, start: int) -> Iterator[Any]:
        if isinstance(self.source, list | tuple):
            yield from self.source
            return
        # Ranks that may divide one stream must shuffle it alike.
        rank = self.runtime.rank if self.plan.training and not self.of_samples else 0
        purpose = (self.plan.seed, self.plan.name, rank, epoch)
        if self.plan.training and isinstance(self.source, DataLoader) and not self.stateful:
            self.source._iterator = None  # persistent workers would carry one epoch into the next
        with rng.isolated(rng.derive(*purpose)):
            with signals.shielded():
                iterator = iter(self.source)
            # A sampler draws at the first item, but when it is restored, in iter().
            first = [] if start else list(islice(iterator, 1))
        iterator = chain(first, iterator)
        for index in count(start):
            # Kept apart from the model's randomness, so that a replay draws the same.
            with rng.isolated(rng.derive(*purpose, index)):
                items = list(islice(iterator, self.per_batch))
                if not items:
                    return
                item = self._own_batch(items) if self.of_samples else items[0]
            yield item

    def _own_batch(self, samples: list[Any]) -> tuple[Any, int]:
        own = self._own(len(samples)) if self.whole else range(len(samples))
        if not own or len(samples) < min(self.plan.smallest, self.per_batch):
            return None, 0
        return self.collate(samples[own.start : own.stop]), len(own)

    def _part(self, batch: Any, position: int) -> Part:
        size = batch_size(batch)
        if self.plan.training:
            smallest = self.plan.smallest
            skip = size < smallest <= (getattr(self.source, "batch_size", None) or 0)
        else:
            skip = self.whole and (position - 1) % self.runtime.world_size != self.runtime.rank
        return Part(None, 0, position) if skip else Part(batch, size, position)

    def _own(self, size: int) -> range:
        return share(range(size), self.runtime, self.plan)[0]

    def _count_batches(self) -> int | None:
        try:
            batches = math.ceil(len(self.source) / self.per_batch)
        except TypeError:
            return None
        return self.runtime.largest(batches)[0]

    def _same_on_all_ranks(self, samples: int) -> bool:
        source: Any = self.source
        name = f"data.{self.plan.name}"
        if isinstance(source, DataLoader) and is_map_style(source.dataset):
            samplers = (source.sampler, getattr(source.batch_sampler, "sampler", None))
            if sharded := [each for each in samplers if isinstance(each, DistributedSampler)]:
                if not self.plan.training and sharded[0].total_size != len(sharded[0].dataset):  # type: ignore[arg-type]
                    log.warning("%s: DistributedSampler miscounts samples. Pass the Dataset.", name)
                return False
        probe = iterables.peek(source, max(samples, 16) if self.of_samples else 1)
        same = len(set(self.runtime.gather(iterables.fingerprint(probe)))) == 1 and bool(probe)
        if same and self.plan.training and not self.of_samples:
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
        is_open = self._open is not None
        generators = self._open if is_open else iterables.generator_states(self.source)
        return {"source": source, "generators": generators, "open": is_open, "read": self._was_read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # At once: the next epoch's loader may be a new one, with the same generator.
        iterables.set_generator_states(self.source, state["generators"])
        self._saved = state

    def _restore(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        with rng.isolated(0), signals.shielded():
            if not state["open"] and state["read"] and self.cap is not None:
                next(iter(self.source), None)  # a limit cut that epoch: don't go on in its middle
            elif not state["open"]:
                self.source.state_dict()  # torchdata restores lazily, and draws when it does
