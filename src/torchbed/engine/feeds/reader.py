"""Iterates a user's loader or stream, with seeds that depend only on the place in it."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from torchbed.engine import rng
from torchbed.engine.contracts import Stateful
from torchbed.engine.feeds import iterables
from torchbed.engine.feeds.batches import FeedOptions
from torchbed.engine.runtime import NO_CONTEXT
from torchbed.utils import signals


@dataclass
class _ReadAhead:
    """An epoch that was opened early. Training goes on with it, so a look costs no second pass."""

    epoch: int
    state: dict[str, Any]  # the reader's, before
    iterator: Iterator[Any]
    groups: deque[list[Any]] = field(default_factory=deque)  # read, and not yet trained on
    reached_end: bool = False
    is_taken: bool = False


class Reader(Stateful):
    """Reads `group_size` items at a time. It resumes by the source's own state, else by replay."""

    def __init__(self, source: Any, group_size: int, options: FeedOptions, rank: int) -> None:
        self.source, self.group_size, self.options = source, group_size, options
        self.stateful = iterables.has_state(source)
        # Ranks that may divide one stream must shuffle it alike.
        self._rank = rank if options.training and not isinstance(source, IterableDataset) else 0
        self._epoch_generators: list[Tensor] | None = None  # at the running epoch's start
        self._was_read = False
        self._saved: dict[str, Any] | None = None  # applied late: a peek would disturb it
        self._ahead: _ReadAhead | None = None

    def read(
        self, epoch: int, position: int, limit: int | None, collate: Callable[[list[Any], int], Any]
    ) -> Generator[Any, None, None]:
        """`collate(items, seed)` of each group after `position`, up to the group `limit`."""
        saved, self._saved = self._saved, None
        if position and not (saved and saved["open"]):
            self._saved = saved
            return  # this rank's stream ended before the others'
        start = 0  # where the source stands; from there to `position` it is replayed
        if saved and saved["source"] is not None:
            self._restore(saved, is_limited=limit is not None)
            start = saved.get("start", position)
        rewinds = not self.options.training
        with iterables.rewinding(self.source, self.stateful) if rewinds else NO_CONTEXT:
            stop = None if limit is None else max(limit - start, 0)
            yield from islice(self._groups(epoch, start, collate), position - start, stop)
        self._epoch_generators = self._ahead = None

    def peek(self, epoch: int, items: int) -> list[Any]:
        """The first items of the epoch."""
        is_fresh = not (self._saved or self._was_read) or (self._ahead and not self._ahead.is_taken)
        # Under a limit, what was read beyond it would be missing from the source's next epoch.
        may_overshoot = self.stateful and self.options.is_limited
        if not is_fresh or may_overshoot or not iterables.is_stream(self.source):
            return iterables.peek(self.source, items)
        if not self._ahead:
            state = {"source": None, "generators": self._generator_states()}
            iterator = self._open(epoch, 0, state)
            self._ahead = _ReadAhead(epoch, {**state, "open": False, "read": False}, iterator)
        ahead = self._ahead
        while len(ahead.groups) * self.group_size < items and not ahead.reached_end:
            with rng.isolated(self._seed(epoch, len(ahead.groups))):
                group = list(islice(ahead.iterator, self.group_size))
            ahead.groups += [group] if group else []
            ahead.reached_end = len(group) < self.group_size
        return list(islice(chain.from_iterable(ahead.groups), items))

    def _groups(
        self, epoch: int, start: int, collate: Callable[[list[Any], int], Any]
    ) -> Iterator[Any]:
        early: deque[list[Any]] = deque()
        if (ahead := self._ahead) and ahead.epoch == epoch and not ahead.is_taken:
            iterator, early, ahead.is_taken = ahead.iterator, ahead.groups, True
        else:
            self._ahead = None
            iterator = self._open(epoch, start)
        if isinstance(self.source, list | tuple):  # nothing in it draws
            yield from iterator
            return
        for index in count(start):
            # Kept apart from the model's randomness, so that a replay draws the same.
            with rng.isolated(seed := self._seed(epoch, index)):
                items = early.popleft() if early else list(islice(iterator, self.group_size))
                if not items:
                    return
                item = collate(items, seed)
            yield item

    def _open(self, epoch: int, start: int, state: dict[str, Any] | None = None) -> Iterator[Any]:
        """`state` gets the source's own, from before the first item."""
        source, is_training = self.source, self.options.training
        for owner in iterables.parts_of(source):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)
        self._epoch_generators, self._was_read = self._generator_states(), True
        if isinstance(source, list | tuple):
            return iter(source)
        if is_training and isinstance(source, DataLoader) and not self.stateful:
            # Persistent workers would carry one epoch into the next. No public call ends them.
            source._iterator = None
        with rng.isolated(self._seed(epoch)):
            with signals.shielded():
                if state and self.stateful:  # only here, since torchdata starts a pass for it
                    state["source"] = source.state_dict()
                iterator = iter(source)
            # A sampler draws at the first item, but when it is restored, in iter().
            first = [] if start else list(islice(iterator, 1))
        if is_training and not self.stateful:
            self.stateful = iterables.iterator_has_state(source)
        return chain(first, iterator)

    def _seed(self, *place: int) -> int:
        return rng.derive(self.options.seed, self.options.name, self._rank, *place)

    def state_dict(self) -> dict[str, Any]:
        if self._saved:
            return self._saved
        if (ahead := self._ahead) and not ahead.is_taken:
            return ahead.state
        if ahead and (ahead.groups or ahead.reached_end):  # the source is further than training
            return {**ahead.state, "open": True, "read": True, "start": 0}
        with rng.isolated(0), signals.shielded():
            source = self.source.state_dict() if self.stateful else None
        is_open = self._epoch_generators is not None
        generators = self._epoch_generators if is_open else self._generator_states()
        return {"source": source, "generators": generators, "open": is_open, "read": self._was_read}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stateful = self.stateful or state["source"] is not None
        # At once: the next epoch's loader may be a new one, with the same generator.
        generators = iterables.generators_of(self.source, self.stateful)
        for generator, saved in zip(generators, state["generators"], strict=False):
            generator.set_state(saved)
        self._saved, self._ahead = state, None

    def _generator_states(self) -> list[Tensor]:
        return [each.get_state() for each in iterables.generators_of(self.source, self.stateful)]

    def _restore(self, state: dict[str, Any], is_limited: bool) -> None:
        self.source.load_state_dict(state["source"])
        with rng.isolated(0), signals.shielded():
            if not state["open"] and state["read"] and is_limited:
                next(iter(self.source), None)  # a limit cut that epoch: don't go on in its middle
            elif not state["open"]:
                self.source.state_dict()  # torchdata restores lazily, and draws when it does
