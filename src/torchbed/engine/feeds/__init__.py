"""Turns a split into this rank's batches, and keeps the position in the training data."""

from torch.nn.modules.batchnorm import _BatchNorm  # the BatchNorms have no public base class

from torchbed.engine.contracts import Data, Task
from torchbed.engine.feeds.batches import FeedOptions, MicroBatch
from torchbed.engine.feeds.cursor import Cursor
from torchbed.engine.feeds.datasets import is_map_style
from torchbed.engine.feeds.iterables import peek
from torchbed.engine.feeds.streams import Feed, make_feed
from torchbed.engine.feeds.time_chunks import TimeChunkCursor
from torchbed.engine.runtime import Runtime

__all__ = [
    "Cursor",
    "Feed",
    "FeedOptions",
    "MicroBatch",
    "TimeChunkCursor",
    "is_map_style",
    "make_cursor",
    "make_feed",
    "peek",
]


def make_cursor(task: Task, data: Data, runtime: Runtime, seed: int) -> Cursor:
    settings = runtime.settings
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in task.modules())
    options = FeedOptions(
        name="train",
        seed=seed,
        limit=settings.overfit_batches or settings.limit_train_batches or 1,  # 0 never trains
        training=True,
        shuffle=data.shuffle,
        smallest=2 if has_batch_norm else 1,
    )
    kind = TimeChunkCursor if settings.truncated_bptt_steps else Cursor
    return kind(data, runtime, options)
