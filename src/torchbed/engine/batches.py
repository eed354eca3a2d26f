"""A map-style data set as this rank's batches: order, shards, limits and position."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data import default_collate as collate

from torchbed.engine import rng
from torchbed.engine.contracts import BatchedDataset, Data, Stateful
from torchbed.engine.runtime import Runtime
from torchbed.utils import signals
from torchbed.utils.errors import UsageError


class Part(NamedTuple):
    """This rank's part of a global batch."""

    batch: Any  # None if this rank has no sample of it
    size: int
    position: int  # where the feed stands after this batch
    total: int | None = None  # the global batch's size, where every rank has a part


class Plan(NamedTuple):
    """How to read a split."""

    name: str
    seed: int
    limit: int | float
    training: bool = False
    shuffle: bool = False
    smallest: int = 1  # the fewest samples that a part may have


def is_map_style(split: Any) -> bool:
    indexed = hasattr(split, "__getitem__") and hasattr(split, "__len__")
    return indexed and not isinstance(split, list | tuple | IterableDataset)


class DatasetFeed(Stateful):
    """A map-style data set. Its position counts samples, so it holds for any number of ranks."""

    def __init__(self, dataset: Any, data: Data, runtime: Runtime, plan: Plan) -> None:
        if len(dataset) == 0:
            raise UsageError(f"data.{plan.name} is empty. Check its path and its split sizes.")
        self.dataset, self.data, self.runtime, self.plan = dataset, data, runtime, plan
        self.resident = isinstance(dataset, BatchedDataset) and dataset.move_to(runtime.device)
        self._is_synced = plan.training and runtime.settings.sync_batchnorm
        self.measure()

    def measure(self) -> None:
        samples, batch_size = len(self.dataset), self.data.batch_size
        batches = apply_limit(math.ceil(samples / batch_size), self.plan)
        self.end = min(samples, (batches or 0) * batch_size)
        self.length = len(self._starts(0))
        if self._is_synced and min(batch_size, self.end) < self.runtime.world_size:
            raise UsageError(
                "trainer.sync_batchnorm needs a sample for each process. Raise data.batch_size."
            )

    def batches(self, epoch: int, position: int = 0) -> Iterator[Part]:
        generator = torch.Generator().manual_seed(rng.derive(self.plan.seed, self.plan.name, epoch))
        size = len(self.dataset)
        shuffle = self.plan.shuffle
        order = torch.randperm(size, generator=generator) if shuffle else torch.arange(size)
        seeds = torch.randint(2**62, (size,), generator=generator)
        if self.resident:
            order, seeds = order.to(self.runtime.device), seeds.to(self.runtime.device)
        wanted = (
            (order[own.start : own.stop], seeds[own.start : own.stop])
            for own, _, _ in self._shards(position)
            if own
        )
        loaded = self._load(wanted)
        for own, stop, total in self._shards(position):
            batch = next(loaded) if own else None
            if isinstance(batch, UsageError):
                raise batch
            yield Part(batch, len(own), stop, total)

    def first_batch(self) -> Any:
        indices = torch.arange(min(2, len(self.dataset)))
        indices = indices.to(self.runtime.device) if self.resident else indices
        if isinstance(batch := _Fetcher(self.dataset, self.data)[indices, indices], UsageError):
            raise batch
        return batch

    def _starts(self, position: int) -> range:
        starts = range(position, self.end, self.data.batch_size)
        fewest = max(self.plan.smallest, self.runtime.world_size if self._is_synced else 1)
        # A last batch that is too small for BatchNorm joins the one before.
        return starts[:-1] if len(starts) > 1 and self.end - starts[-1] < fewest else starts

    def _shards(self, position: int) -> Iterator[tuple[range, int, int | None]]:
        starts = self._starts(position)
        for start in starts:
            stop = self.end if start == starts[-1] else start + self.data.batch_size
            own, everyone = share(range(start, stop), self.runtime, self.plan)
            yield own, stop, stop - start if everyone else None

    def _load(self, wanted: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Any]:
        if self.resident:
            return (self.dataset.load_batch(*request) for request in wanted)
        fetcher = _Fetcher(self.dataset, self.data)
        if not self.data.num_workers:
            return map(fetcher.__getitem__, wanted)
        loader = DataLoader(
            fetcher,
            batch_size=None,
            # Lists: a tensor would send the whole epoch's order along with each request.
            sampler=((indices.tolist(), seeds.tolist()) for indices, seeds in wanted),
            collate_fn=_unchanged,
            num_workers=self.data.num_workers,
            pin_memory=self.runtime.device.type == "cuda",
            generator=torch.Generator(),  # or it draws from the global one
        )
        with signals.shielded():
            return iter(loader)


class _Fetcher(Dataset[Any]):
    """Seeds every sample by itself, so that workers, ranks and resuming change nothing."""

    def __init__(self, dataset: Any, data: Data) -> None:
        self.dataset, self.collate = dataset, data.collate_fn or collate

    def __getitem__(self, request: tuple[Any, Any]) -> Any:
        indices, seeds = map(torch.as_tensor, request)
        try:
            if isinstance(self.dataset, BatchedDataset):
                return self.dataset.load_batch(indices, seeds)
            samples = []
            with rng.isolated(0):
                for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
                    rng.seed_everything(seed, rng.CPU)
                    samples.append(self.dataset[index])
                return self.collate(samples)
        except UsageError as error:
            return error  # raised in a worker, its message would turn into a traceback


def share(samples: range, runtime: Runtime, plan: Plan) -> tuple[range, bool]:
    """This rank's run of the samples, and whether every rank has one."""
    smallest = 1 if runtime.settings.sync_batchnorm else plan.smallest
    active = max(1, min(runtime.world_size, len(samples) // smallest))
    size, extra = divmod(len(samples), active)
    start = runtime.rank * size + min(runtime.rank, extra)
    return samples[start : start + size + (runtime.rank < extra)], active == runtime.world_size


def apply_limit(batches: int | None, plan: Plan) -> int | None:
    if isinstance(plan.limit, int):
        return plan.limit if batches is None else min(batches, plan.limit)
    if batches is None and plan.limit < 1:
        raise UsageError(
            f"data.{plan.name} has no length, so a limit of {plan.limit} means nothing. "
            "Give the limit as a number of batches."
        )
    return batches and max(1, math.floor(batches * plan.limit + 1e-9))


def _unchanged(batch: Any) -> Any:
    return batch
