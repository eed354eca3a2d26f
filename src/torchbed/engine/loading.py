"""Loads a `Dataset`'s batches, in this process or in workers, with a seed for each sample."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from torchbed.engine import rng
from torchbed.engine.checksum import checksum_of
from torchbed.engine.data import BatchedDataset, Collate
from torchbed.utils import signals
from torchbed.utils.errors import UsageError

Request = tuple[Any, Any]  # a batch's indices and its samples' seeds, as tensors, arrays or lists


class BatchLoader(Dataset[Any]):
    """Gives each sample a seed of its own, so that workers, ranks and resuming change nothing.

    Seeding takes longer than reading a cheap sample. So it seeds only the global generators that
    the set has drawn from so far. A batch that draws from another one is loaded again.
    """

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self.dataset, self.collate = dataset, collate or default_collate
        self.is_batched = isinstance(dataset, BatchedDataset)
        self.seeded: set[str] = set()  # the names of those generators
        self.watch = rng.DrawWatch()

    def __getitem__(self, request: Request) -> Any:
        """A worker calls this."""
        try:
            return self.load(request)
        except UsageError as error:
            return error  # If a worker raised it, its message would turn into a traceback.

    def load(self, request: Request) -> Any:
        if self.is_batched:
            return self.dataset.load_batch(*map(torch.as_tensor, request))
        indices, seeds = request
        while True:
            self.watch.start()
            try:
                if self.seeded:
                    samples = list(map(self._read_seeded, _as_list(indices), _as_list(seeds)))
                else:
                    samples = _read_together(self.dataset, _as_list(indices))
                batch = self.collate(samples)
            finally:
                drawn_from = self.watch.undo()
            if drawn_from <= self.seeded:
                return batch
            self.seeded |= drawn_from

    def _read_seeded(self, index: int, seed: int) -> Any:
        for name in self.seeded:
            rng.SEEDERS[name](seed)
        return self.dataset[index]


def _read_together(dataset: Any, indices: list[int]) -> list[Any]:
    """Uses `__getitems__`, unless a subclass has overridden `__getitem__` alone."""
    if type(dataset) is Subset:
        return _read_together(dataset.dataset, [dataset.indices[index] for index in indices])
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            samples = dataset.__getitems__(indices)
            if isinstance(samples, list) and len(samples) == len(indices):
                return samples
        if "__getitem__" in vars(kind):
            break
    return list(map(dataset.__getitem__, indices))


class Workers:
    """The processes that load. Each has a copy of the set, so they are replaced when it changes."""

    def __init__(self, batch_loader: BatchLoader, count: int, pin_memory: bool) -> None:
        self.batch_loader, self.count, self.pin_memory = batch_loader, count, pin_memory
        self._checksum: int | None = None
        self._loader: Any = None

    def load(self, requests: Iterator[Request]) -> Iterator[Any]:
        checksum = checksum_of((self.batch_loader.dataset, self.batch_loader.collate))
        if checksum is None or checksum != self._checksum:
            self._checksum = checksum
            self._loader = DataLoader(
                self.batch_loader,
                batch_size=None,
                sampler=_Sampler(),
                collate_fn=_unchanged,
                num_workers=self.count,
                persistent_workers=checksum is not None,
                pin_memory=self.pin_memory,
                generator=torch.Generator(),  # Without one, it draws from the global generator.
            )
        # A slice of a tensor would take the whole epoch's order along to the worker.
        self._loader.sampler.requests = (tuple(map(_as_list, each)) for each in requests)
        with signals.shielded():
            return iter(self._loader)

    def stop(self) -> None:
        self._checksum = self._loader = None


class _Sampler:
    requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


def _as_list(numbers: Any) -> list[int]:
    return numbers if isinstance(numbers, list) else numbers.tolist()


def _unchanged(batch: Any) -> Any:
    return batch
