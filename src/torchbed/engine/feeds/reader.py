"""Iterates a user's loader or stream, with seeds that depend only on the place in it."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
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
class _Pass:
    """One iteration of the source. A look at its start opens it, and training goes on in it."""

    epoch: int
    iterator: Iterator[Any]
    read: int  # the groups taken from the source
    given: int  # and those of them handed on
    generators: list[Tensor]  # their states, and the source's, before the first group
    source_at_start: Any = None
    source_before_last: Any = None  # before the last group that the limit allows
    early: deque[list[Any]] = field(default_factory=deque)  # read, and not yet handed on
    has_ended: bool = False  # whether the source has run out
    is_look: bool = False  # so far
    ended_in_look: bool = False

    @property
    def is_ahead(self) -> bool:
        """Whether the source is further than reading it in step with training would have it."""
        return bool(self.early) or self.ended_in_look


class Reader(Stateful):
    """Reads `group_size` items at a time. It resumes by the source's own state, else by replay."""

    def __init__(self, source: Any, group_size: int, options: FeedOptions, rank: int) -> None:
        self.source, self.group_size, self.options = source, group_size, options
        self.stateful = iterables.has_state(source)
        self.limit = options.limit if isinstance(options.limit, int) else None  # in groups
        # Ranks that may divide one stream must shuffle it alike.
        self._rank = rank if options.training and not isinstance(source, IterableDataset) else 0
        self._pass: _Pass | None = None  # the latest
        self._is_running = False
        self._saved: dict[str, Any] | None = None  # applied late: a peek would disturb it
        self._may_be_spent = False  # restored at the end of a pass, which it may take for its start

    def read(
        self, epoch: int, position: int, collate: Callable[[list[Any], int], Any]
    ) -> Generator[Any, None, None]:
        """`collate(items, seed)` of each group after `position`."""
        if position and not (self._saved and self._saved["open"]):
            return  # the stream had ended, or this rank's before the others'
        rewinds = not self.options.training
        with iterables.rewinding(self.source, self.stateful) if rewinds else NO_CONTEXT:
            current, self._is_running = self._start(epoch, position), True
            start = current.given  # from there to `position` the source is replayed
            stop = None if self.limit is None else max(self.limit - start, 0)
            yield from islice(self._groups(current, collate), position - start, stop)
        self._is_running = False
        if current.is_ahead and (cut := self._state_at_limit()):
            self._restore(cut)

    def peek(self, epoch: int, items: int) -> list[Any]:
        """The first items of the epoch."""
        is_fresh = self._pass.is_look if self._pass else not self._saved
        # What is read beyond a limit must be put back, which takes a state from before its end.
        is_final = self.stateful and self.options.is_limited and (self.limit or 0) < 2
        if not is_fresh or is_final or not iterables.is_stream(self.source):
            return iterables.peek(self.source, items)
        look = self._pass = self._pass or self._open(epoch, 0, is_look=True)
        while len(look.early) * self.group_size < items and not look.has_ended:
            with rng.isolated(self._seed(epoch, look.read)):
                if group := self._next_group(look):
                    look.early.append(group)
        look.ended_in_look = look.has_ended
        return list(islice(chain.from_iterable(look.early), items))

    def _start(self, epoch: int, position: int) -> _Pass:
        saved, self._saved, start = self._saved, None, 0
        if saved and saved["source"] is not None:
            self._restore(saved)
            start = saved.get("start", position) if position else 0
        if not (self._pass and self._pass.is_look and self._pass.epoch == epoch):
            self._pass = self._open(epoch, start)
        self._pass.is_look = False
        return self._pass

    def _groups(self, current: _Pass, collate: Callable[[list[Any], int], Any]) -> Iterator[Any]:
        if isinstance(self.source, list | tuple):  # nothing in it draws
            yield from current.iterator
            return
        while True:
            # Kept apart from the model's randomness, so that a replay draws the same.
            with rng.isolated(seed := self._seed(current.epoch, current.given)):
                items = current.early.popleft() if current.early else self._next_group(current)
                if not items:
                    return
                item = collate(items, seed)
            current.given += 1
            yield item

    def _next_group(self, current: _Pass) -> list[Any]:
        current.read += 1
        if self.stateful and self.options.training and 1 < current.read == self.limit:
            current.source_before_last = copy.deepcopy(self.source.state_dict())
        items = list(islice(current.iterator, self.group_size))
        current.has_ended = len(items) < self.group_size
        self._may_be_spent = self._may_be_spent and current.has_ended
        return items

    def _open(self, epoch: int, start: int, is_look: bool = False) -> _Pass:
        source, is_training = self.source, self.options.training
        for owner in iterables.parts_of(source):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(epoch)
        opened = _Pass(epoch, iter(()), start, start, self._generator_states(), is_look=is_look)
        if isinstance(source, list | tuple):
            opened.iterator = iter(source)
            return opened
        if is_training and isinstance(source, DataLoader) and not self.stateful:
            # Persistent workers would carry one epoch into the next. No public call ends them.
            source._iterator = None
        with rng.isolated(self._seed(epoch)):
            with signals.shielded():
                if is_look and self.stateful:  # only here, since torchdata starts a pass for it
                    opened.source_at_start = copy.deepcopy(source.state_dict())
                iterator = iter(source)
            # A sampler draws at the first item, but when it is restored, in iter().
            first = [] if start else list(islice(iterator, 1))
        if self._may_be_spent and not (start or first):
            self._may_be_spent = False
            return self._open(epoch, start)
        if is_training and not self.stateful:
            self.stateful = iterables.iterator_has_state(source)
        opened.iterator = chain(first, iterator)
        return opened

    def _seed(self, *place: int) -> int:
        return rng.derive(self.options.seed, self.options.name, self._rank, *place)

    def state_dict(self) -> dict[str, Any]:
        """`source` is its own state after `start` groups, by default at the feed's position."""
        current = self._pass
        if state := self._saved or self._state_at_limit():
            return state
        if current and (current.is_look or (self._is_running and current.is_ahead)):
            state = {"source": current.source_at_start, "generators": current.generators}
            return {**state, "open": not current.is_look, "read": not current.is_look, "start": 0}
        with rng.isolated(0), signals.shielded():
            source = self.source.state_dict() if self.stateful else None
        is_open = bool(current and self._is_running and not current.has_ended)
        generators = current.generators if current and is_open else self._generator_states()
        state = {"source": source, "generators": generators, "open": is_open, "read": bool(current)}
        return {**state, "has_ended": bool(current and current.has_ended)}

    def _state_at_limit(self) -> dict[str, Any] | None:
        """After a pass that the limit cut, some sources go on and others start again. Reading
        that pass's last group once more leaves either kind as it was."""
        last = self._pass
        if not last or last.source_before_last is None or last.given != self.limit:
            return None
        state = {"source": last.source_before_last, "generators": [], "open": False, "read": True}
        return {**state, "start": last.given - 1, "cut_epoch": last.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stateful = self.stateful or state["source"] is not None
        # At once: the next epoch's loader may be a new one, with the same generator.
        generators = iterables.generators_of(self.source, self.stateful)
        for generator, saved in zip(generators, state["generators"], strict=False):
            generator.set_state(saved)
        self._saved, self._pass = state, None

    def _generator_states(self) -> list[Tensor]:
        return [each.get_state() for each in iterables.generators_of(self.source, self.stateful)]

    def _restore(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(copy.deepcopy(state["source"]))
        self._may_be_spent = True
        if "cut_epoch" in state:
            cut = self._open(state["cut_epoch"], state["start"])
            with rng.isolated(self._seed(cut.epoch, cut.read)):
                self._next_group(cut)
        elif not state["open"]:
            with rng.isolated(0), signals.shielded():
                if self.limit and state["read"] and not state.get("has_ended"):
                    next(
                        iter(self.source), None
                    )  # a limit cut that pass: don't go on in its middle
                else:
                    self.source.state_dict()  # torchdata restores lazily, and draws when it does
