"""The ranks of a job, and the collectives that pass plain values between them."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchbed.engine import rendezvous
from torchbed.engine.modules import is_plain
from torchbed.utils.files import machine_lock
from torchbed.utils.settings import FOREVER

T = TypeVar("T")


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

    def from_main(self, value: T) -> T:
        """The main rank's value, on every rank."""
        return self.from_rank(value, 0)

    def from_rank(self, value: T, source: int) -> T:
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

    def weights_from_main(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Like `from_main`, for a state dict on the host. It makes no copy on the way."""
        if self.world_size == 1:
            return weights
        large = {n: (x.shape, x.dtype) for n, x in weights.items() if _is_large_and_plain(x)}
        others = {name: None if name in large else x for name, x in weights.items()}
        large, received = self.from_main((large, others))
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
    def patiently(self) -> Iterator[None]:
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
        with self.patiently():  # a download takes as long as it takes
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
