"""`trainer.save_in_background`: a thread writes a copy of the state while the training goes on."""

import copy
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.containers import map_leaves
from torchbed.engine.contracts import Callback, Context
from torchbed.engine.modules import is_plain
from torchbed.engine.ranks import Ranks
from torchbed.engine.shards import is_sharded, local


class BackgroundWriter(Callback):
    """As the first callback, it ends a save before the others rank a newer state.

    So `on_save` finds them as they were when the save began.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._pending: tuple[Future[None], Callable[[], None]] | None = None
        # The last copy's memory. Filling it again is several times faster than getting more.
        self._buffers: dict[Any, list[Tensor]] = {}

    def snapshot(self, tree: Any) -> Any:
        """A copy on the host. No write may be under way."""
        spare, self._buffers = self._buffers, defaultdict(list)
        copies: dict[Any, Tensor] = {}

        def copy_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return copy.deepcopy(leaf)
            if not is_plain(leaf):
                return leaf.detach().to("cpu", copy=True)
            kind = is_sharded(leaf), leaf.shape, leaf.stride(), leaf.dtype
            # Tied weights are one memory. The address of a rank's empty share says nothing.
            key = id(leaf) if is_sharded(leaf) else (leaf.device, leaf.data_ptr(), kind)
            if key not in copies:
                room = (
                    spare[kind].pop() if spare.get(kind) else torch.empty_like(leaf, device="cpu")
                )
                local(room).copy_(local(leaf).detach())
                self._buffers[kind].append(room)
                copies[key] = room
            return copies[key]

        return map_leaves(copy_leaf, tree)

    def start(self, write: Callable[[], None], then: Callable[[], None]) -> None:
        """Every rank calls this. `then` runs in the training's thread, once all have written."""
        executor = ThreadPoolExecutor(1, "save")
        self._pending = executor.submit(write), then
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Raises what the write has raised."""
        if self._pending:
            (writing, then), self._pending = self._pending, None
            writing.result()
            self.ranks.barrier()
            then()

    def wait_alone(self) -> None:
        """After an error, when the other ranks may be anywhere."""
        if self._pending:
            (writing, then), self._pending = self._pending, None
            if writing.exception() is None and self.ranks.is_main:
                with suppress(Exception):  # the first error is the one to report
                    then()

    def on_step_end(self, context: Context) -> None:
        # Several ranks ask each other only at logging steps, where they wait anyway.
        if self._pending and (context.logging or context.world_size == 1):
            is_done = (writing := self._pending[0]).done()
            has_failed = is_done and writing.exception() is not None
            any_is_busy, any_has_failed = self.ranks.all_reduce_max(not is_done, has_failed)
            if any_has_failed or not any_is_busy:
                self.wait()

    def on_validation_end(self, context: Context) -> None:
        self.wait()

    on_epoch_end = on_fit_end = on_validation_end
