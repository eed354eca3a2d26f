"""Turns a split into this rank's batches, and keeps the position in the training data."""

from torch.nn.modules.batchnorm import _BatchNorm  # the BatchNorms have no public base class

from torchbed.engine.contracts import Data, Task
from torchbed.engine.feeds.batches import FeedOptions, MicroBatch
from torchbed.engine.feeds.cursor import Cursor
from torchbed.engine.feeds.iterables import is_map_style, peek
from torchbed.engine.feeds.kinds import Feed, make_feed
from torchbed.engine.feeds.recorded import RecordedFeed
from torchbed.engine.feeds.streams import open_reader, peek_at
from torchbed.engine.feeds.time_chunks import TimeChunkCursor
from torchbed.engine.feeds.whole import can_read_whole, read_whole
from torchbed.engine.runtime import Runtime

__all__ = [
    "Cursor",
    "Feed",
    "FeedOptions",
    "MicroBatch",
    "RecordedFeed",
    "TimeChunkCursor",
    "can_read_whole",
    "is_map_style",
    "make_cursor",
    "make_feed",
    "open_reader",
    "peek",
    "peek_at",
    "read_whole",
    "training_options",
]


def training_options(data: Data, runtime: Runtime, seed: int) -> FeedOptions:
    settings = runtime.settings
    limit = settings.overfit_batches or settings.limit_train_batches or 1  # 0 never trains
    return FeedOptions("train", seed, limit, training=True, shuffle=data.shuffle)


def make_cursor(task: Task, data: Data, runtime: Runtime, seed: int) -> Cursor:
    has_batch_norm = any(isinstance(module, _BatchNorm) for module in task.modules())
    options = training_options(data, runtime, seed)._replace(smallest=2 if has_batch_norm else 1)
    kind = TimeChunkCursor if runtime.settings.truncated_bptt_steps else Cursor
    return kind(data, runtime, options)
