"""Collects a run's state from its named parts, and hands it back to them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torchbed.engine import rng
from torchbed.engine.checkpoints import files, names
from torchbed.engine.checkpoints.background import BackgroundWriter
from torchbed.engine.checkpoints.files import Checkpoint
from torchbed.engine.checkpoints.parts import ProgressState, TaskState
from torchbed.engine.checkpoints.storage import Storage
from torchbed.engine.checkpoints.weights import progress_of
from torchbed.engine.containers import on_host, without_numpy
from torchbed.engine.contracts import Context, Progress
from torchbed.engine.folder_watch import FolderWatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.optim.optimizers import parameters_of
from torchbed.utils.errors import Diverged, Interrupted
from torchbed.utils.runs import checkpoint_path, run_folder_of


class Best(NamedTuple):
    weights: dict[str, Any]  # those that differ from the task's, or all
    step: int
    metrics: dict[str, float]  # the latest of each, at that step
    progress: dict[str, Any] | None = None  # the task's, at that step


class Checkpointer:
    """All that the loop knows of checkpoints.

    A part has `state_dict` and `load_state_dict`. The `shared` parts are alike on all ranks and
    saved once; the `per_rank` parts are saved for each.
    """

    def __init__(
        self,
        context: Context,
        storage: Storage,
        hooks: Hooks,
        seed: int,
        shared: dict[str, Any],
        per_rank: dict[str, Any],
        folder_watch: FolderWatch,
        background: BackgroundWriter | None = None,
    ) -> None:
        self.context, self.hooks, self.seed = context, hooks, seed
        self.runtime, self.storage = hooks.runtime, storage
        self._task_state = TaskState(context.task)
        self.shared = {"task": self._task_state, "progress": ProgressState(context), **shared}
        self.per_rank, self.folder_watch, self.background = per_rank, folder_watch, background
        self._absent_loggers: dict[str, Any] = {}  # kept, since they may come back to their files

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Encloses a fit's saves. However it ends, a save that has begun is completed."""
        with self.folder_watch:
            if self.context.folder:
                self.storage.check_folder(self.folder_watch)
            self._remove_retired()
            try:
                yield
            except Interrupted:
                self._wait()
                raise
            finally:
                if self.background:
                    self.background.wait_alone()
            self._remove_retired()

    def save(self) -> None:
        """Writes `last.ckpt` if the run has a folder, and tells the callbacks."""
        if self.context.folder:
            self.folder_watch.check()
            self.write(checkpoint_path(self.context.folder, "last"))

    def write(self, path: Path) -> None:
        context, background = self.context, self.background
        self._wait()
        checkpoint = self._collect()
        if background:
            checkpoint = background.snapshot(checkpoint)
        if self.runtime.is_main:
            names.retire(path)
        write = self.storage.writer(checkpoint, path)
        if background:
            then = copy.copy(context.progress), dict(context.metrics)
            background.start(write, partial(self._announce_as_of, *then))
        else:
            write()
            self.runtime.barrier()
            self._announce()

    def restore(self, saved: Checkpoint) -> None:
        """A part that the checkpoint lacks, such as a new callback, starts afresh.

        This takes the state out of `saved`, which frees its memory.
        """
        del saved["state_dict"]
        states = saved.pop("state")
        for name in list(states):
            if name in self.shared:
                self.shared[name].load_state_dict(self._fetch(name, states.pop(name)))
            elif name.startswith("logger/"):
                self._absent_loggers[name] = self._fetch(name, states.pop(name))
        requests = self.context.progress.stop_requests
        requests[:] = [name for name in requests if f"callback/{name}" in self.shared]
        saved["ranks"] = self._fetch("ranks", saved["ranks"])
        own = self._own_state(saved) or saved["ranks"][0]
        for name, part in self.per_rank.items():
            part.load_state_dict(own[name])

    def is_up_to_date(self, saved: Checkpoint) -> bool:
        """Whether the restored checkpoint is this folder's own, with this config."""
        context = self.context
        source = context.parent and run_folder_of(context.parent)
        return source == context.folder and saved["config"] == context.config

    def seed_rank(self, saved: Checkpoint | None) -> None:
        """Gives this rank randomness of its own: the saved one, on as many ranks as before."""
        runtime = self.runtime
        seed = rng.derive(self.seed, "model", runtime.rank, self.context.progress.step)
        rng.seed_everything(seed, runtime.device)
        if saved and (own := self._own_state(saved)):
            rng.set_state(own["rng"], runtime.device)

    def best(self) -> Best:
        """The checkpoint that a callback has chosen, else the present state. On every rank."""
        context, step = self.context, self.context.progress.step
        if (best := self._read_best()) is None:
            if context.folder and context.is_main:  # an earlier start may have monitored something
                names.remove(context.folder, "best")
            return Best(self.hooks.evaluation_weights(), step, context.metrics)
        # The final validation comes after the last save.
        return best._replace(metrics=context.metrics) if best.step == step else best

    def _read_best(self) -> Best | None:
        runtime = self.runtime
        if not (path := runtime.from_main(self.context.best_path)):
            return None
        rest: Any = None
        if runtime.is_main:
            saved = files.read(path, lazily=True)
            rest = saved["global_step"], saved["state"]["progress"]["metrics"], progress_of(saved)
        return Best(self.storage.read_weights(path), *runtime.from_main(rest))

    def _collect(self) -> Checkpoint:
        """Empty on a rank that has nothing to write."""
        task, progress, runtime = self.context.task, self.context.progress, self.runtime
        evaluation_weights = self.hooks.evaluation_weights()
        if runtime.all_reduce_max(not self._task_state.is_finite())[0]:
            raise Diverged(f"The weights are no longer finite after step {progress.step}.")
        own = on_host(_states_of(self.per_rank))
        ranks = runtime.all_gather_object({**own, "rng": rng.get_state(runtime.device)})
        if not self.storage.writes:
            return {}
        state = _states_of(self.shared)
        self.storage.check_state(state)
        checkpoint = {
            "format_version": self.storage.version,
            "revision": files.REVISION,
            "config": self.context.config,
            "state_dict": {**state["task"]["weights"], **evaluation_weights},
            "epoch": max(progress.epoch, 0),
            "global_step": progress.step,
            "seed": self.seed,
            "spec": task.spec,
            "evaluating_callbacks": self.hooks.listeners("on_evaluate"),
            "state": state | self._absent_loggers,
            "ranks": ranks,
        }
        return without_numpy(checkpoint)

    def _wait(self) -> None:
        if self.background:
            self.background.wait()

    def _announce(self) -> None:
        self.hooks.observe("on_save")
        self._remove_retired()

    def _announce_as_of(self, progress: Progress, metrics: dict[str, float]) -> None:
        """Shows the callbacks the step that was saved, though the training has moved on."""
        context = self.context
        present = context.progress, context.metrics
        progress.stop_requests = context.progress.stop_requests
        context.progress, context.metrics = progress, metrics
        try:
            self._announce()
        finally:
            context.progress, context.metrics = present
            context.progress.stop_requests = progress.stop_requests

    def _remove_retired(self) -> None:
        if self.context.folder and self.context.is_main:
            names.remove_retired(self.context.folder)

    def _fetch(self, name: str, state: Any) -> Any:
        parameters: Any = dict(self.context.task.named_parameters(remove_duplicate=False))
        if name.startswith("optimizer/"):
            parameters = dict(enumerate(parameters_of([self.shared[name].optimizer])))
        return self.storage.fetch(state, parameters)

    def _own_state(self, saved: Checkpoint) -> dict[str, Any] | None:
        ranks = saved["ranks"]
        return ranks[self.runtime.rank] if len(ranks) == self.runtime.world_size else None


def _states_of(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}
