"""The ranks of a job, and the collectives that pass plain values between them."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from torchbed.engine import rendezvous
from torchbed.engine.modules import is_plain
from torchbed.utils.files import machine_lock
from torchbed.utils.settings import FOREVER

T = TypeVar("T")
UNREAD = -1  # A rank sends this as its counts if it has not read its next batches yet.


class Ranks:
    """Its collectives run over gloo, so that they never wait for a GPU."""

    exchanges = 0  # how many of the collectives below this process has begun
    _timeout: float = 1800  # of the process group, which all instances share

    def __init__(self) -> None:
        rendezvous.join_ranks()
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if joined else 0
        self.is_main = self.rank == 0
        self._host_group: Any = None
        if joined and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        Ranks.exchanges += 1
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """The value of the rank `source`, on every rank."""
        if self.world_size == 1:
            return value
        Ranks.exchanges += 1
        file, is_source = io.BytesIO(), self.rank == source
        if is_source:
            torch.save(value, file)  # plain pickle can't restore all of torch's dtypes
        saved = [file.getvalue()]
        dist.broadcast_object_list(saved, source, group=self._host_group)
        # It comes from one of this job's own ranks, never from a file.
        return value if is_source else torch.load(io.BytesIO(saved[0]), weights_only=False)

    def broadcast_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The main rank's state dict, on every rank's host. It makes no copy on the way."""
        if self.world_size == 1:
            return weights
        large = {n: (x.shape, x.dtype) for n, x in weights.items() if _is_large_and_plain(x)}
        others = {name: None if name in large else x for name, x in weights.items()}
        large, received = self.broadcast_object((large, others))
        for name, (shape, dtype) in large.items():
            own = weights[name].contiguous() if self.is_main else torch.empty(shape, dtype=dtype)
            dist.broadcast(own.flatten().view(torch.uint8), 0, group=self._host_group)
            received[name] = own
        return weights if self.is_main else received

    def all_reduce_max(self, *numbers: int) -> Sequence[int]:
        """For each number, its maximum over the ranks."""
        if self.world_size == 1:
            return numbers
        # A gather takes half of a reduction's round trips.
        return [int(max(column)) for column in zip(*self.start_gathering(*numbers)(), strict=True)]

    def start_gathering(self, *numbers: float) -> Callable[[], list[list[float]]]:
        """Returns a function that waits for every rank's numbers, in rank order."""
        Ranks.exchanges += 1
        own = torch.tensor(numbers, dtype=torch.float64)
        rows = [torch.empty_like(own) for _ in range(self.world_size)]
        work: Any = dist.all_gather(rows, own, group=self._host_group, async_op=True)

        def wait() -> list[list[float]]:
            work.wait()
            return [row.tolist() for row in rows]

        return wait

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def set_timeout(self, seconds: float) -> None:
        """How long a rank waits for the others."""
        Ranks._timeout = seconds
        if self.world_size > 1 and dist.is_initialized():
            rendezvous.set_timeout(self._host_group, seconds)

    @contextmanager
    def no_timeout(self) -> Iterator[None]:
        """Collectives in this block have no time limit. A rank that dies still ends them."""
        usual = Ranks._timeout
        self.set_timeout(FOREVER)
        try:
            yield
        finally:
            self.set_timeout(usual)

    @contextmanager
    def first_on_machine(self, name: str) -> Iterator[None]:
        """One process per machine runs the block first, also among unrelated runs."""
        with self.no_timeout():  # a download takes as long as it takes
            if self.local_rank == 0:
                with machine_lock(name):
                    yield
                self.barrier()
            else:
                self.barrier()
                yield
            self.barrier()


def _is_large_and_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and is_plain(value) and value.numel() > 1000


class Requests(NamedTuple):
    signum: int = 0  # the number of the stop signal that has come, or 0
    save: bool = False
    stop: bool = False


class Status(NamedTuple):
    batches: int = UNREAD  # how many batches the rank's next window has
    filled: int = UNREAD  # how many of those have samples
    requests: Requests = Requests()


class StatusExchange:
    """The one message per update that ranks exchange on the host: who has samples, who would stop.

    A rank sends it before an update and reads the answers afterwards, so it normally doesn't wait.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._own = self._sent = Status()
        self._answers: Callable[[], list[list[float]]] = list
        self._requests = Requests()  # This rank keeps its requests until all have acted on them.
        self._has_sent_early = False

    def agree(self, requests: Requests, wait: bool) -> Requests:
        """After an update: what all ranks do now. With `wait`, that is what any of them asks for.

        Otherwise only a rank with a request waits. If all have one, they act at once. If some have
        gone on, the others follow them, and all act after the next update.
        """
        self._requests = requests
        is_due = any(any(status.requests) for status in self._received())
        if not (wait or is_due or any(requests)):
            return Requests()
        self._send(Status(requests=requests))
        statuses = self._received()
        if any(status.batches != UNREAD for status in statuses):
            self._has_sent_early = True
            return Requests()
        self._answers, self._requests = list, Requests()
        return Requests(*map(max, zip(*(status.requests for status in statuses), strict=True)))

    def announce(self, batches: int, filled: int) -> None:
        """Before an update: tells the others of this rank's window, and doesn't wait."""
        self._own = Status(batches, filled, self._requests)
        if not self._has_sent_early:
            self._send(self._own)
        self._has_sent_early = False

    def longest_window(self, full: int) -> tuple[int, bool]:
        """The most batches that any rank has announced, and whether any of them has samples."""

        def is_full(status: Status) -> bool:
            return status.batches == full and status.filled > 0

        # One full window settles both, so only a rank whose stream has run out has to wait.
        if is_full(self._sent) or any(map(is_full, self._received())):
            return full, True
        statuses = self.statuses()
        return max(x.batches for x in statuses), any(x.filled for x in statuses)

    def statuses(self) -> list[Status]:
        """What each rank has announced. Every rank must call this."""
        if any(status.batches == UNREAD for status in self._received()):
            self._send(self._own)
        return self._received()

    def _send(self, status: Status) -> None:
        self._sent = status
        self._answers = self.ranks.start_gathering(status.batches, status.filled, *status.requests)

    def _received(self) -> list[Status]:
        return [
            Status(int(batches), int(filled), Requests(int(signum), bool(save), bool(stop)))
            for batches, filled, signum, save, stop in self._answers()
        ]
