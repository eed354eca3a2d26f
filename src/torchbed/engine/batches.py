"""What all feeds share. A feed turns one split into this rank's batches."""

import dataclasses
import math
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchbed.engine.callback import Stateful
from torchbed.engine.containers import attribute_tensors
from torchbed.engine.data import Data
from torchbed.engine.runtime import Runtime
from torchbed.engine.task import Task
from torchbed.utils.errors import UsageError


@dataclasses.dataclass(slots=True)
class MicroBatch:
    """This rank's share of one batch."""

    batch: Any  # None if this rank has no sample of it
    size: int | None  # its number of samples, or None if that isn't certain
    position: int  # where the feed stands after this batch
    kwargs: Mapping[str, Any] | None = None  # further arguments for `training_step`


Window = list[MicroBatch]  # the batches of one update: `accumulate_grad_batches` of them


class FeedOptions(NamedTuple):
    name: str  # of the split
    seed: int
    limit: int | float = 1.0  # a number of batches, or a share of them
    training: bool = False
    shuffle: bool = False
    smallest: int = 1  # the fewest samples that a micro-batch may have
    batch_size_of: Any = None  # the task's `batch_size`
    spreads_limit: bool = False  # whether a limit takes a sample of the whole, not the first ones
    kept: Mapping[str, Any] = {}  # what a stored run keeps of an earlier release; see `migrate.py`


class Feed(Stateful):
    length: int | None = None  # the number of batches that it yields, if that is known
    end: int | None = None  # the position after the last batch, if that is certain
    is_sharded = False  # whether the split holds this rank's samples only
    is_stream = True  # If not, all ranks know its batches beforehand.
    needs_layout = True  # whether a position holds only for one batch size
    counted_entry: str | None = None  # in a dict of loaders, the one whose samples are the batch's

    def __init__(self, split: Any, data: Data, runtime: Runtime, options: FeedOptions) -> None:
        self.split, self.data, self.runtime, self.options = split, data, runtime, options
        self.collate = (data.train_collate_fn if options.training else None) or data.collate_fn
        self.drop_last = options.name == "train" and data.drop_last
        ask = options.batch_size_of  # A task may use that name for a number of its own.
        is_own = callable(ask) and getattr(ask, "__func__", None) is not Task.batch_size
        self._ask_task: Callable[[Any], int | None] | None = ask if is_own else None

    def measure(self, epoch: int = 0) -> None:
        """Sets `length` and `end`. It is called before each pass, since a split may grow."""

    def batches(self, epoch: int, position: int = 0) -> Generator[MicroBatch, None, None]:
        """Yields the epoch's batches after this position."""
        raise NotImplementedError

    def first_batch(self) -> Any:
        """A batch that shows the shapes, or None. Reading it doesn't affect the training."""

    def close(self) -> None:
        """Ends the processes that load."""

    def micro_batch(self, batch: Any, given: int | None, position: int, exact: bool) -> MicroBatch:
        """`given` samples went into the batch, and `exact` says that it holds just those."""
        if batch is None:
            return MicroBatch(None, 0, position)
        size = self._ask_task(batch) if self._ask_task else None
        if size is not None:
            size = int(size)
        elif not exact:
            size = count_samples(batch[self.counted_entry] if self.counted_entry else batch, given)
        else:
            size = given
        return MicroBatch(None if size == 0 else batch, size, position)

    def refuse_unlike_ranks(self, summary: int | str) -> None:
        if self.options.training and len(set(self.runtime.all_gather_object(summary))) > 1:
            raise UsageError(
                f"The processes have different samples or batches as data.{self.options.name}, "
                "but the trainer divides one Dataset among them. Make it alike on all, as "
                "Data.start_epoch does, or pass each one's own loader with data.sharded=true."
            )

    def own_share(self, samples: range) -> range:
        """This rank's part of a batch's samples."""
        runtime = self.runtime
        if runtime.world_size == 1:
            return samples
        smallest = 1 if runtime.settings.sync_batchnorm else self.options.smallest
        active = max(1, min(runtime.world_size, len(samples) // smallest))
        size, extra = divmod(len(samples), active)
        start = runtime.rank * size + min(runtime.rank, extra)
        return samples[start : start + size + (runtime.rank < extra)]

    def apply_limit(self, batches: int | None) -> int | None:
        """How many of the batches to read. None stands for an unknown number."""
        limit = self.options.limit
        if isinstance(limit, int):
            return limit if batches is None else min(batches, limit)
        if batches is None and limit < 1:
            raise UsageError(
                f"data.{self.options.name} has no length, so a limit of {limit} means nothing. "
                "Give the limit as a number of batches."
            )
        return batches and max(1, math.floor(batches * limit + 1e-9))


def count_samples(batch: Any, given: int | None = None) -> int | None:
    """The number of samples in a batch, or None if it isn't certain.

    A ready batch counts by the first dimension that its tensors share. A batch that a collate
    function has made of `given` samples counts by those, unless its labels show that it has
    dropped some. More labels may be further samples, or the samples' tokens or nodes.
    """
    if type(batch) is tuple and len(batch) == 2 and type(batch[0]) is type(batch[1]) is Tensor:
        first, second = batch[0].shape, batch[1].shape  # This is the usual case, at less cost.
        if first and second and first[0] == second[0] and given in (None, first[0]):
            return first[0]
    shapes = _shapes(batch, is_whole_batch=True)
    if given is None and not shapes:
        shapes = [each.shape for each in attribute_tensors(batch) if each.ndim]
    lengths = {shape[0] for shape in shapes}
    if given is None:
        has_tensor = len(lengths) == 1 and shapes.count((shapes[0][0], ...)) < len(shapes)
        return lengths.pop() if has_tensor else None
    labels = {shape[0] for shape in shapes if len(shape) == 1}
    counts = labels if len(lengths) == 1 and max(lengths) <= given else set()
    is_list = type(batch) is list and len(batch) == given
    is_list_of_samples = is_list and len({getattr(each, "ndim", None) for each in batch}) == 1
    fits_given = (given in lengths or not lengths) and min(labels, default=given) >= given
    if is_list_of_samples or fits_given:
        counts = counts | {given}
    return counts.pop() if len(counts) == 1 else None


def _shapes(value: Any, is_whole_batch: bool = False) -> list[Any]:
    """The shape of each field of a batch. A list of tensors or objects has (its length, ...)."""
    if isinstance(value, list | tuple) and not isinstance(value, PackedSequence):
        if not value or isinstance(value[0], str | int | float):
            return [(len(value),)]
        if not is_whole_batch:
            return [(len(value), ...)]
        fields: Any = value
    elif isinstance(value, Mapping):
        fields = value.values()
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        is_array = getattr(value, "ndim", 0) and not getattr(value, "is_nested", False)
        return [value.shape] if is_array else []
    return [shape for field in fields for shape in _shapes(field)]
