"""A map-style data set as this rank's batches: order, shards, limits and position."""

import math
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from torchbed.engine import rng
from torchbed.engine.contracts import BatchedDataset, Data, Stateful
from torchbed.engine.contracts.data import Collate
from torchbed.engine.feeds import permutation
from torchbed.engine.feeds.batches import (
    FeedOptions,
    MicroBatch,
    apply_limit,
    own_collate,
    own_share,
)
from torchbed.engine.feeds.order import ComputedOrder, StoredOrder
from torchbed.engine.runtime import Runtime
from torchbed.utils import signals
from torchbed.utils.errors import UsageError, say_once, warn_once


class DatasetFeed(Stateful):
    """A map-style data set. Its position counts samples, so it holds for any number of ranks."""

    def __init__(self, dataset: Any, data: Data, runtime: Runtime, plan: FeedOptions) -> None:
        if len(dataset) == 0:
            raise UsageError(f"data.{plan.name} is empty. Check its path and its split sizes.")
        self.dataset, self.data, self.runtime, self.options = dataset, data, runtime, plan
        self.on_device = isinstance(dataset, BatchedDataset) and dataset.move_to(runtime.device)
        self._syncs_batch_norm = plan.training and runtime.settings.sync_batchnorm
        self.drop_last = plan.name == "train" and data.drop_last
        self.collate = own_collate(data, plan)
        if self.collate and isinstance(dataset, BatchedDataset):
            warn_once(f"data.{plan.name} loads whole batches, so a collate function is ignored.")
        self.measure()

    def measure(self) -> None:
        """Sets `length`, in batches, and `end`, the position after the last."""
        samples, batch_size = len(self.dataset), self.data.batch_size
        if self.drop_last and samples < batch_size:
            raise UsageError(
                f"data.drop_last leaves nothing of {samples} samples. Lower data.batch_size."
            )
        whole = samples // batch_size if self.drop_last else math.ceil(samples / batch_size)
        self.end = min(samples, (apply_limit(whole, self.options) or 0) * batch_size)
        self.length = len(self._starts(0))
        if self.length * batch_size < self.end:
            say_once("The last batch is too small for BatchNorm, and joins the one before.")
        if self._syncs_batch_norm and min(batch_size, self.end) < self.runtime.world_size:
            raise UsageError(
                "trainer.sync_batchnorm needs a sample for each process. Raise data.batch_size."
            )

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        order = self._order(epoch)
        loaded = self._load(order.take(own) for own, _ in self._shards(position) if own)
        keeps_count = not (self.collate or isinstance(self.dataset, BatchedDataset))
        for own, stop in self._shards(position):
            batch = next(loaded) if own else None
            if isinstance(batch, UsageError):
                raise batch
            if keeps_count:
                yield MicroBatch(batch, len(own), stop)
            else:
                yield MicroBatch.counted(batch, len(own), stop)

    def first_batch(self, epoch: int = 0) -> Any:
        indices = torch.arange(min(2, len(self.dataset)))
        indices = indices.to(self.runtime.device) if self.on_device else indices
        batch = _BatchLoader(self.dataset, self.collate)[indices, indices]
        if isinstance(batch, UsageError):
            raise batch
        return batch

    def _order(self, epoch: int) -> StoredOrder | ComputedOrder:
        size, options = len(self.dataset), self.options
        seed = rng.derive(options.seed, options.name, epoch)
        device = self.runtime.device if self.on_device else rng.CPU
        weights = self.data.sample_weights if options.name == "train" else None
        if size > permutation.LARGEST_STORED and weights is None and not options.stores_order:
            return ComputedOrder(size, options.shuffle, seed, device)
        return StoredOrder(size, options.shuffle, weights, seed, device)

    def _starts(self, position: int) -> range:
        """The position at which each remaining batch starts."""
        size = self.data.batch_size
        if self.drop_last:
            return range(position, self.end - size + 1, size)
        starts = range(position, self.end, size)
        fewest = max(
            self.options.smallest, self.runtime.world_size if self._syncs_batch_norm else 1
        )
        # A last batch that is too small for BatchNorm joins the one before.
        return starts[:-1] if len(starts) > 1 and self.end - starts[-1] < fewest else starts

    def _shards(self, position: int) -> Iterator[tuple[range, int]]:
        """For each batch: this rank's samples, and the position after it."""
        starts = self._starts(position)
        for start in starts:
            takes_rest = start == starts[-1] and not self.drop_last
            stop = self.end if takes_rest else start + self.data.batch_size
            yield own_share(range(start, stop), self.runtime, self.options), stop

    def _load(self, requests: Iterator[tuple[Tensor, Tensor]]) -> Iterator[Any]:
        if self.on_device:
            return (self.dataset.load_batch(*request) for request in requests)
        batch_loader = _BatchLoader(self.dataset, self.collate)
        if not self.data.num_workers:
            return map(batch_loader.__getitem__, requests)
        loader = DataLoader(
            batch_loader,
            batch_size=None,
            # Lists: a tensor would send the whole epoch's order along with each request.
            sampler=((indices.tolist(), seeds.tolist()) for indices, seeds in requests),
            collate_fn=_unchanged,
            num_workers=self.data.num_workers,
            pin_memory=self.runtime.device.type == "cuda",
            generator=torch.Generator(),  # or it draws from the global one
        )
        with signals.shielded():
            return iter(loader)


class _BatchLoader(Dataset[Any]):
    """Seeds every sample by itself, so that workers, ranks and resuming change nothing."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset, self.collate = dataset, collate or default_collate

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


def _unchanged(batch: Any) -> Any:
    return batch
