"""The loop only copies the state to the host, and a thread writes that copy."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import Callback, Context
from torchbed.engine.checkpointer import Checkpointer
from torchbed.engine.containers import map_leaves
from torchbed.engine.fit import Fit
from torchbed.engine.modules import is_plain
from torchbed.engine.progress import Progress
from torchbed.engine.shards import is_sharded, local
from torchbed.utils.errors import Interrupted


def before_fit(fit: Fit) -> None:
    if fit.settings.save_in_background:
        plain = fit.checkpointer
        background = BackgroundCheckpointer(fit.strategy, fit.hooks, plain.shared, plain.per_rank)
        fit.checkpointer = background
        fit.hooks.prepend("(background saves)", FinishSaves(background))


class BackgroundCheckpointer(Checkpointer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pending: tuple[Future[None], Callable[[], None]] | None = None
        # Filling the last copy's memory again is several times faster than getting more.
        self._buffers: dict[Any, list[Tensor]] = {}

    def write(self, path: Path) -> None:
        self.wait()
        write = self.storage.writer(self.snapshot(self.collect(path)), path)
        then = copy.copy(self.context.progress), dict(self.context.metrics)
        executor = ThreadPoolExecutor(1, "save")
        self._pending = executor.submit(write), partial(self._announce_as_of, *then)
        executor.shutdown(wait=False)

    def wait(self) -> None:
        """Every rank must call this. It raises what the write has raised."""
        if self._pending:
            (writing, announce), self._pending = self._pending, None
            writing.result()
            self.runtime.barrier()
            announce()

    def finish_if_written(self) -> None:
        if self._pending:
            is_done = (writing := self._pending[0]).done()
            has_failed = is_done and writing.exception() is not None
            any_is_busy, any_has_failed = self.runtime.all_reduce_max(not is_done, has_failed)
            if any_has_failed or not any_is_busy:
                self.wait()

    @contextmanager
    def using_folder(self) -> Iterator[None]:
        """However the fit ends, a save that has begun is completed."""
        with super().using_folder():
            try:
                yield
            except Interrupted:
                self.wait()
                raise
            finally:
                # After an error the other ranks may be anywhere, so this doesn't wait for them.
                if self._pending and self._pending[0].exception() is None and self.runtime.is_main:
                    with suppress(Exception):  # The first error is the one to report.
                        self._pending[1]()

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

    def _announce_as_of(self, progress: Progress, metrics: dict[str, float]) -> None:
        """Shows the callbacks the step that was saved, though the training has moved on."""
        context = self.context
        present = context.progress, context.metrics
        progress.stop_requests = context.progress.stop_requests
        context.progress, context.metrics = progress, metrics
        try:
            self.announce()
        finally:
            context.progress, context.metrics = present
            context.progress.stop_requests = progress.stop_requests


class FinishSaves(Callback):
    """It ends a save before the other callbacks rank a newer state.

    So `on_save` finds them as they were when the save began.
    """

    def __init__(self, checkpointer: BackgroundCheckpointer) -> None:
        self.checkpointer = checkpointer

    def on_step_end(self, context: Context) -> None:
        # Several ranks ask each other only at logging steps, where they wait anyway.
        if context.logging or context.world_size == 1:
            self.checkpointer.finish_if_written()

    def on_validation_end(self, context: Context) -> None:
        self.checkpointer.wait()

    on_epoch_end = on_fit_end = on_validation_end
