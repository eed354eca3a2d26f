"""Scores the same few samples at two batch sizes."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from torchbed.engine import BatchedDataset
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.loggable import scalars_of
from torchbed.engine.streams import first_items, is_map_style


def scores_by_batch_size(
    evaluator: Evaluator, stage: str
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yields two sizes with their scores for each split whose batch size can be lowered."""
    data, usual = evaluator.data, evaluator.data.batch_size
    splits = getattr(data, stage)
    setattr(evaluator.runtime.settings, f"limit_{stage}_batches", 1.0)
    for name, split in splits.items() if isinstance(splits, Mapping) else [("", splits)]:
        is_loader = isinstance(split, DataLoader) and split.batch_sampler is not None
        size = (is_loader and split.batch_size) or usual
        # The last batch is short, or a wrong weight for it wouldn't show.
        few = _few_samples(split.dataset if is_loader else split, 2 * size + size // 3 + 1)
        if few is None or min(size, len(few)) < 2:
            continue
        for data.batch_size in size, min(size, len(few)) // 3 + 1:
            setattr(data, stage, {name: _like(split, few, data.batch_size) if is_loader else few})
            # With a number of batches, no callback runs.
            yield data.batch_size, scalars_of(evaluator.run(stage, max_batches=sys.maxsize))
    data.batch_size = usual


def _few_samples(split: Any, count: int) -> Any:
    """They come from all over a set, which may be sorted by class. Ready batches give None."""
    if isinstance(split, IterableDataset):
        items: Any = first_items(split, count)
        return Subset(items, range(len(items)))
    if not is_map_style(split):
        return None
    places = torch.linspace(0, len(split) - 1, min(count, len(split)), dtype=torch.float64)
    indices = places.round().long()
    if isinstance(split, BatchedDataset):
        return BatchedSubset(split, indices)
    return Subset(split, indices.tolist())


def _like(loader: DataLoader[Any], samples: Any, size: int) -> DataLoader[Any]:
    return DataLoader(samples, size, collate_fn=loader.collate_fn, drop_last=loader.drop_last)


class BatchedSubset(BatchedDataset):
    def __init__(self, whole: BatchedDataset, indices: Tensor) -> None:
        self.whole, self.indices = whole, indices

    def __len__(self) -> int:
        return len(self.indices)

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Any:
        return self.whole.load_batch(self.indices.to(indices.device)[indices], seeds)

    def move_to(self, device: torch.device) -> bool:
        return self.whole.move_to(device)
