"""Collects a run's state from its named parts, and hands it back to them."""

from pathlib import Path
from typing import Any, NamedTuple

from torchbed.engine import rng
from torchbed.engine.checkpoints import files, names
from torchbed.engine.checkpoints.files import Checkpoint
from torchbed.engine.checkpoints.parts import ProgressState, TaskState
from torchbed.engine.checkpoints.weights import progress_of
from torchbed.engine.containers import on_host, without_numpy
from torchbed.engine.contracts import Context
from torchbed.engine.folder_watch import FolderWatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import Diverged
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
        runtime: Runtime,
        hooks: Hooks,
        seed: int,
        shared: dict[str, Any],
        per_rank: dict[str, Any],
        folder_watch: FolderWatch,
    ) -> None:
        self.context, self.runtime, self.hooks, self.seed = context, runtime, hooks, seed
        self._task_state = TaskState(context.task)
        self.shared = {"task": self._task_state, "progress": ProgressState(context), **shared}
        self.per_rank, self.folder_watch = per_rank, folder_watch
        self._absent_loggers: dict[str, Any] = {}  # kept, since they may come back to their files

    def save(self) -> None:
        """Writes `last.ckpt` if the run has a folder, and tells the callbacks."""
        if self.context.folder:
            self.folder_watch.check()
            self.write(checkpoint_path(self.context.folder, "last"))
            self.hooks.observe("on_save")

    def write(self, path: Path) -> None:
        task, progress, runtime = self.context.task, self.context.progress, self.runtime
        evaluation_weights = self.hooks.evaluation_weights()
        if runtime.all_reduce_max(not self._task_state.is_finite())[0]:
            raise Diverged(f"The weights are no longer finite after step {progress.step}.")
        own = on_host(_states_of(self.per_rank))
        ranks = runtime.all_gather_object({**own, "rng": rng.get_state(runtime.device)})
        if runtime.is_main:
            # In one call, so that a tensor in both places is copied and written once.
            state, evaluation_weights = on_host((_states_of(self.shared), evaluation_weights))
            checkpoint = {
                "format_version": files.FORMAT_VERSION,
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
            files.write(without_numpy(checkpoint), path)
        runtime.barrier()

    def restore(self, saved: Checkpoint) -> None:
        """A part that the checkpoint lacks, such as a new callback, starts afresh."""
        for name, state in saved["state"].items():
            if name in self.shared:
                self.shared[name].load_state_dict(state)
            elif name.startswith("logger/"):
                self._absent_loggers[name] = state
        requests = self.context.progress.stop_requests
        requests[:] = [name for name in requests if f"callback/{name}" in self.shared]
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
        best = self.runtime.from_main(self._read_best() if self.runtime.is_main else None)
        if best is None:
            return Best(self.hooks.evaluation_weights(), step, context.metrics)
        # The final validation comes after the last save.
        return best._replace(metrics=context.metrics) if best.step == step else best

    def _read_best(self) -> Best | None:
        if self.context.best_path:
            best = files.read(self.context.best_path)
            metrics = best["state"]["progress"]["metrics"]
            return Best(best["state_dict"], best["global_step"], metrics, progress_of(best))
        if self.context.folder:  # an earlier start may have monitored something
            names.remove(self.context.folder, "best")
        return None

    def _own_state(self, saved: Checkpoint) -> dict[str, Any] | None:
        ranks = saved["ranks"]
        return ranks[self.runtime.rank] if len(ranks) == self.runtime.world_size else None


def _states_of(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}
