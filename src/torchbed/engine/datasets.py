"""A map-style `Dataset` as this rank's batches. Its position counts samples."""

import math
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import accumulate, chain, pairwise
from typing import Any

import torch

from torchbed.engine import order, rng
from torchbed.engine.batches import Feed, FeedOptions, MicroBatch
from torchbed.engine.data import BatchedDataset, Data, has_sharded
from torchbed.engine.loading import BatchLoader, Workers
from torchbed.engine.runtime import Runtime
from torchbed.engine.streams import set_epoch
from torchbed.utils.calls import build
from torchbed.utils.errors import UsageError, say_once, warn_once


def dataset_feed(split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> "DatasetFeed":
    is_sampled = data.batch_sampler is not None and options.name == "train"
    return (SampledFeed if is_sampled else DatasetFeed)(split, data, runtime, options)


class DatasetFeed(Feed):
    end: int
    is_stream = needs_layout = False

    def __init__(self, split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        super().__init__(split, data, runtime, options)
        if len(split) == 0:
            raise UsageError(f"data.{options.name} is empty. Check its path and its split sizes.")
        if runtime.world_size > 1 and has_sharded(data, options.name):
            raise UsageError(
                f"data.sharded says that each process has its own data.{options.name}, but the "
                "trainer divides a Dataset itself. Give every process the whole Dataset, and list "
                "only loaders and streams in data.sharded. Or pass a DataLoader of each share."
            )
        is_batched = isinstance(split, BatchedDataset)
        if self.collate and is_batched:
            warn_once(f"data.{options.name} loads whole batches, so a collate function is ignored.")
        self.on_device = is_batched and split.move_to(runtime.device)
        self.device = runtime.device if self.on_device else rng.CPU  # where the indices are needed
        self.keeps_samples = not (self.collate or is_batched)  # The user's code may drop some.
        self.loader = BatchLoader(split, self.collate)
        self.workers = Workers(self.loader, data.num_workers, runtime.device.type == "cuda")
        syncs = options.training and runtime.settings.sync_batchnorm
        self.needed_ranks = runtime.world_size if syncs else 1  # Each of these needs a sample.

    def measure(self, epoch: int = 0) -> None:
        samples, batch_size = len(self.split), self.data.batch_size
        self.refuse_unlike_ranks(samples)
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
        take = self.order(epoch).take
        # Workers ask ahead of the training, so they go through the shares by themselves.
        with closing(take(own) for own, _ in self.shares(position) if own) as requests:
            in_workers = self.data.num_workers and not self.on_device
            loaded = self.workers.load(requests) if in_workers else None
            for own, stop in self.shares(position):
                if not own:
                    batch = None
                elif loaded is None:
                    batch = self.loader.load(take(own))
                elif isinstance(batch := next(loaded), UsageError):
                    raise batch
                yield self.micro_batch(batch, len(own), stop, self.keeps_samples)

    def first_batch(self) -> Any:
        indices = torch.arange(min(2, len(self.split)), device=self.device)
        return self.loader.load((indices, indices))

    def close(self) -> None:
        self.workers.stop()

    def order(self, epoch: int) -> order.Order:
        size, options = len(self.split), self.options
        seed, device = rng.derive(options.seed, options.name, epoch), self.device
        if options.spreads_limit and self.end < size:
            return order.SpreadOrder(size, self.end, seed, device)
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

    def shares(self, position: int) -> Iterator[tuple[range, int]]:
        """For each batch: the places of this rank's samples, and the position after the batch."""
        starts, size = self._starts(position), self.data.batch_size
        takes_rest = None if self.drop_last or not starts else starts[-1]
        for start in starts:
            stop = self.end if start == takes_rest else start + size
            yield self.own_share(range(start, stop)), stop


class SampledFeed(DatasetFeed):
    """`data.batch_sampler` chooses the batches, and each is divided among the ranks as usual."""

    needs_layout = True

    def measure(self, epoch: int = 0) -> None:
        if self.data.sample_weights is not None or self.data.drop_last:
            raise UsageError(
                "data.batch_sampler chooses the batches alone. Leave out data.sample_weights, "
                "data.balanced and data.drop_last."
            )
        batches = self._draw(epoch)
        batches = batches[: self.apply_limit(len(batches))]
        self.indices = torch.tensor(list(chain(*batches)), dtype=torch.long, device=self.device)
        self.bounds = [0, *accumulate(map(len, batches))]
        self.length, self.end = len(batches), self.bounds[-1]
        self.refuse_unlike_ranks(zlib.crc32(repr(batches).encode()))
        if min(map(len, batches), default=self.needed_ranks) < self.needed_ranks:
            raise UsageError("trainer.sync_batchnorm needs a sample for each process in a batch.")

    def order(self, epoch: int) -> order.Order:
        seed = rng.derive(self.options.seed, self.options.name, epoch)
        stored = order.StoredOrder(self.end, False, None, seed, self.device)
        stored.indices = self.indices
        return stored

    def shares(self, position: int) -> Iterator[tuple[range, int]]:
        for start, stop in pairwise(self.bounds):
            if start >= position:
                yield self.own_share(range(start, stop)), stop

    def _draw(self, epoch: int) -> list[list[int]]:
        """It builds the sampler anew for each epoch, since the set may have changed."""
        factory, size = self.data.batch_sampler, self.data.batch_size
        seed, passes = rng.derive(self.options.seed, "batch_sampler", epoch), []
        if not callable(factory):
            raise UsageError(
                "data.batch_sampler must be a class or a function that takes the Dataset, and "
                "gives the sampler. In a config, add _partial_: true."
            )
        with rng.isolated(seed):
            sampler = build("data.batch_sampler", factory, self.split, batch_size=size)
        # A second pass shows a generator of its own, which would repeat one order in every epoch.
        for _ in range(1 if epoch or isinstance(sampler, Iterator) else 2):
            with rng.isolated(seed + 1):
                set_epoch(sampler, epoch)
                passes.append([torch.as_tensor(batch).tolist() for batch in sampler])
        if passes[0] != passes[-1]:
            raise UsageError(
                "data.batch_sampler gives other batches for the same seed and epoch, so a run "
                "couldn't resume. Shuffle a copy of its indices, with the global generators or "
                "with one that its set_epoch seeds."
            )
        valid = range(len(self.split))
        if not all(type(x) is list and all(map(valid.__contains__, x)) for x in passes[0]):
            raise UsageError(f"data.batch_sampler must yield lists of indices below {len(valid)}.")
        return list(filter(None, passes[0]))
