"""A map-style `Dataset` as this rank's batches. Its position counts samples."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from torchbed.engine import order, rng
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch
from torchbed.engine.data import BatchedDataset, Data
from torchbed.engine.loading import BatchLoader, Workers
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError, say_once, warn_once


class DatasetFeed(Feed):
    end: int

    def __init__(self, split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        super().__init__(split, data, runtime, options)
        if len(split) == 0:
            raise UsageError(f"data.{options.name} is empty. Check its path and its split sizes.")
        named = ["train"] if data.sharded is True else data.sharded or []
        if runtime.world_size > 1 and options.name in named:
            raise UsageError(
                f"data.sharded says that each process has its own data.{options.name}, but the "
                "trainer divides a Dataset itself. Give every process the whole Dataset, and list "
                "only loaders and streams in data.sharded. Or pass a DataLoader of each share."
            )
        is_batched = isinstance(split, BatchedDataset)
        if self.collate and is_batched:
            warn_once(f"data.{options.name} loads whole batches, so a collate function is ignored.")
        self.on_device = is_batched and split.move_to(runtime.device)
        self.keeps_samples = not (self.collate or is_batched)  # The user's code may drop some.
        self.loader = BatchLoader(split, self.collate)
        self.workers = Workers(self.loader, data.num_workers, runtime.device.type == "cuda")
        syncs = options.training and runtime.settings.sync_batchnorm
        self.needed_ranks = runtime.world_size if syncs else 1  # Each of these needs a sample.

    def measure(self) -> None:
        samples, batch_size = len(self.split), self.data.batch_size
        if self.drop_last and samples < batch_size:
            raise UsageError(
                f"data.drop_last leaves nothing of {samples} samples. Lower data.batch_size."
            )
        whole = samples // batch_size if self.drop_last else math.ceil(samples / batch_size)
        self.end = min(samples, (self.apply_limit(whole) or 0) * batch_size)
        self.length = len(self._starts(0))
        if self.length * batch_size < self.end:
            say_once("The last batch is too small for BatchNorm, and joins the one before.")
        if self.end and min(batch_size, self.end) < self.needed_ranks:
            raise UsageError(
                "trainer.sync_batchnorm needs a sample for each process. Raise data.batch_size."
            )

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        take = self._order(epoch).take
        # Workers ask ahead of the training, so they go through the shares by themselves.
        with closing(take(own) for own, _ in self._shares(position) if own) as requests:
            in_workers = self.data.num_workers and not self.on_device
            loaded = self.workers.load(requests) if in_workers else None
            for own, stop in self._shares(position):
                if not own:
                    batch = None
                elif loaded is None:
                    batch = self.loader.load(take(own))
                elif isinstance(batch := next(loaded), UsageError):
                    raise batch
                yield self.micro_batch(batch, len(own), stop, self.keeps_samples)

    def first_batch(self) -> Any:
        indices = torch.arange(min(2, len(self.split)))
        indices = indices.to(self.runtime.device) if self.on_device else indices
        return self.loader.load((indices, indices))

    def close(self) -> None:
        self.workers.stop()

    def _order(self, epoch: int) -> order.StoredOrder | order.ComputedOrder:
        size, options = len(self.split), self.options
        seed = rng.derive(options.seed, options.name, epoch)
        device = self.runtime.device if self.on_device else rng.CPU
        weights = self.data.sample_weights if options.name == "train" else None
        if size > order.LARGEST_STORED and weights is None and not options.kept.get("stores_order"):
            return order.ComputedOrder(size, options.shuffle, seed, device)
        stored = order.StoredOrder(size, options.shuffle, weights, seed, device)
        if not self.loader.is_batched:  # NumPy cuts a slice several times faster.
            stored.indices, stored.seeds = stored.indices.numpy(), stored.seeds.numpy()
        return stored

    def _starts(self, position: int) -> range:
        """The position at which each remaining batch starts."""
        size = self.data.batch_size
        if self.drop_last:
            return range(position, self.end - size + 1, size)
        starts, fewest = (
            range(position, self.end, size),
            max(self.options.smallest, self.needed_ranks),
        )
        # A last batch that is too small for BatchNorm joins the one before.
        return starts[:-1] if len(starts) > 1 and self.end - starts[-1] < fewest else starts

    def _shares(self, position: int) -> Iterator[tuple[range, int]]:
        """For each batch: the places of this rank's samples, and the position after the batch."""
        starts, size = self._starts(position), self.data.batch_size
        takes_rest = None if self.drop_last or not starts else starts[-1]
        for start in starts:
            stop = self.end if start == takes_rest else start + size
            yield self.own_share(range(start, stop)), stop
