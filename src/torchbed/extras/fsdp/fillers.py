"""Keeps idle ranks in step: a rank without samples runs another's batch, and so takes its path."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torchbed.engine.batches import MicroBatch
from torchbed.engine.containers import on_host
from torchbed.engine.runtime import Runtime


class Round(NamedTuple):
    """Each rank's next batch of an evaluation."""

    own: MicroBatch | None
    positions: dict[int, float]  # each batch's position, by rank. Idle ranks are left out.


def rounds(runtime: Runtime, batches: Iterator[MicroBatch]) -> Iterator[Round]:
    """Until the last rank has run out of batches."""
    while True:
        own = next(batches, None)
        answers = runtime.start_gathering(own.position if own else -1)()
        positions = {rank: position for rank, (position,) in enumerate(answers) if position >= 0}
        if not positions:
            return
        yield Round(own, positions)


def own_or_filler(runtime: Runtime, own: MicroBatch | None, lenders: list[int]) -> MicroBatch:
    """`lenders` are the ranks that have a batch. Every rank must call this."""
    if own and len(lenders) == runtime.world_size:
        return own
    lent = lend(runtime, own, lenders[0])
    return own or lent


def borrow_fillers(runtime: Runtime, window: list[MicroBatch]) -> dict[int, MicroBatch]:
    """This rank's fillers for an update, by their places in the window."""
    if all(status.filled == len(window) for status in runtime.status.statuses()):
        return {}
    fillers, of_ranks = {}, runtime.all_gather_object([each.batch is not None for each in window])
    for place, has_samples in enumerate(zip(*of_ranks, strict=True)):
        if any(has_samples) and not all(has_samples):
            lent = lend(runtime, window[place], has_samples.index(True))
            if window[place].batch is None:
                fillers[place] = replace(lent, kwargs=runtime.move(lent.kwargs))
    return fillers


def lend(runtime: Runtime, own: MicroBatch | None, lender: int) -> MicroBatch:
    """The lender's batch, on every rank."""
    return runtime.broadcast_object(on_host(own if runtime.rank == lender else None), lender)
