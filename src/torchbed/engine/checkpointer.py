"""Collects a run's state from its named parts into a checkpoint, and hands it back to them."""

import dataclasses
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbed.engine import checkpoints, rng, states
from torchbed.engine.callback import Context, Stateful
from torchbed.engine.checkpoints import Checkpoint, Storage
from torchbed.engine.containers import on_host, without_numpy
from torchbed.engine.hooks import Hooks
from torchbed.engine.optim import parameters_of
from torchbed.engine.shards import local
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Task
from torchbed.engine.weights import load_weights, progress_of
from torchbed.utils.errors import Diverged, FolderGone, say_once
from torchbed.utils.files import write_text
from torchbed.utils.links import own_folder
from torchbed.utils.runs import checkpoint_path, run_folder_of


class Best(NamedTuple):
    weights: dict[str, Any]  # those that differ from the task's, or all
    step: int
    metrics: dict[str, float]  # the latest of each, at that step
    progress: dict[str, Any] | None = None  # the task's, at that step


class Checkpointer:
    """A part is anything with `state_dict` and `load_state_dict`.

    The `shared` parts are saved once, as the main rank has them. Where a user's part differs on
    another rank, as a replay buffer does, that rank saves the difference. The `per_rank` parts
    are saved whole for each rank.
    """

    def __init__(
        self, strategy: Strategy, hooks: Hooks, shared: dict[str, Any], per_rank: dict[str, Any]
    ) -> None:
        self.strategy, self.hooks, self.context = strategy, hooks, hooks.context
        self.runtime, self.storage = strategy.runtime, strategy.storage
        own: dict[str, Any] = {
            "task": TaskState(strategy.task),
            "progress": ProgressState(self.context),
        }
        self.shared, self.per_rank = own | shared, per_rank
        self._absent_loggers: dict[str, Any] = {}  # Their states are kept, in case they come back.
        self._marker: Path | None = None

    def save(self) -> None:
        """Writes `last.ckpt` if the run has a folder, and tells the callbacks."""
        if self.context.folder:
            self.check_folder()
            self.write(checkpoint_path(self.context.folder, "last"))

    def write(self, path: Path) -> None:
        self.storage.writer(self.collect(path), path)()
        self.runtime.barrier()
        self.announce()

    def collect(self, path: Path) -> Checkpoint:
        """The checkpoint that will replace `path`. It is empty on a rank that writes nothing."""
        context, runtime = self.context, self.runtime
        evaluation_weights = self.hooks.evaluation_weights()
        if runtime.all_reduce_max(not self.shared["task"].is_finite())[0]:
            raise Diverged(f"The weights are no longer finite after step {context.progress.step}.")
        own = on_host({name: part.state_dict() for name, part in self.per_rank.items()})
        state = states.pack_numpy({n: x.state_dict() for n, x in self._users_parts().items()})
        if runtime.world_size > 1:
            own["differences"] = self._differences(state)
        ranks = runtime.all_gather_object({**own, "rng": rng.get_state(runtime.device)})
        if not self.storage.writes:
            return {}
        state |= {n: part.state_dict() for n, part in self.shared.items() if n not in state}
        self.storage.check_state(state)
        if runtime.is_main:
            checkpoints.retire(path)
        checkpoint = {
            "format_version": self.storage.version,
            "revision": checkpoints.REVISION,
            "config": context.config,
            "state_dict": {**state["task"]["weights"], **evaluation_weights},
            "epoch": max(context.progress.epoch, 0),
            "global_step": context.progress.step,
            "seed": self.strategy.seed,
            "spec": context.task.spec,
            "split": context.data.split_record,
            "evaluating_callbacks": list(self.hooks.listeners["on_evaluate"]),
            "state": state | self._absent_loggers,
            "ranks": ranks,
        }
        return without_numpy(checkpoint)

    def refuse_unsaveable(self) -> None:
        """Finds at the start what the first save would refuse."""
        for name, part in self._users_parts().items() if self.context.folder else ():
            state = None
            with suppress(Exception):  # It may have no state to give yet. A save would raise.
                state = part.state_dict()
            states.refuse_unsaveable(name, state)

    def announce(self) -> None:
        self.hooks.call_isolated("on_save")
        self._remove_retired()

    def restore(self, saved: Checkpoint) -> None:
        """A part that the checkpoint lacks, such as a new callback, starts afresh.

        This loads the shared parts, and takes them out of `saved`, which frees their memory.
        """
        del saved["state_dict"]
        stored, runtime = saved.pop("state"), self.runtime
        ranks = saved["ranks"] = self._fetch("ranks", saved["ranks"])
        differences = ranks[runtime.rank % len(ranks)].get("differences", {})
        if len(ranks) != runtime.world_size:
            for name in sorted({name for each in ranks for name in each.get("differences", ())}):
                say_once(
                    f"The state of {name} differed among the run's {len(ranks)} ranks. Each rank "
                    f"now takes that of its number modulo {len(ranks)}."
                )
        for name in list(stored):
            if name in self.shared:
                state = self._fetch(name, stored.pop(name))
                state = states.with_differences(state, differences.get(name, []))
                self.shared[name].load_state_dict(state)
            elif name.startswith("logger/"):
                self._absent_loggers[name] = self._fetch(name, stored.pop(name))
        requests = self.context.progress.stop_requests
        requests[:] = [name for name in requests if f"callback/{name}" in self.shared]

    def restore_ranks(self, saved: Checkpoint) -> None:
        """Loads the `per_rank` parts, after `restore`."""
        ranks, rank, world_size = saved["ranks"], self.runtime.rank, self.runtime.world_size
        for name, part in self.per_rank.items():
            if len(ranks) != world_size and hasattr(part, "load_ranks"):
                part.load_ranks([each[name] for each in ranks[rank::world_size]])
            else:
                part.load_state_dict(ranks[rank if len(ranks) == world_size else 0][name])

    def is_up_to_date(self, saved: Checkpoint) -> bool:
        """Whether the restored checkpoint is this folder's own, with this config."""
        context = self.context
        source = context.parent and run_folder_of(context.parent)
        return source == context.folder and saved["config"] == context.config

    def seed_rank(self, saved: Checkpoint | None) -> None:
        """Gives this rank randomness of its own: the saved one, on as many ranks as before."""
        runtime = self.runtime
        seed = rng.derive(self.strategy.seed, "model", runtime.rank, self.context.progress.step)
        rng.seed_everything(seed, runtime.device)
        if saved and len(saved["ranks"]) == runtime.world_size:
            rng.set_state(saved["ranks"][runtime.rank]["rng"], runtime.device)

    def best(self) -> Best:
        """The checkpoint that a callback has chosen, else the present state, on every rank."""
        context, runtime, step = self.context, self.runtime, self.context.progress.step
        if not (path := runtime.broadcast_object(context.best_path)):
            if context.folder and context.is_main:  # An earlier start may have chosen one.
                checkpoints.remove(context.folder, "best")
            return Best(self.hooks.evaluation_weights(), step, context.metrics)
        rest: Any = None
        if runtime.is_main:
            saved = checkpoints.read(path, lazily=True)
            rest = saved["global_step"], saved["state"]["progress"]["metrics"], progress_of(saved)
        best = Best(self.storage.read_weights(path), *runtime.broadcast_object(rest))
        # The final validation comes after the last save.
        return best._replace(metrics=context.metrics) if best.step == step else best

    @contextmanager
    def using_folder(self) -> Iterator[None]:
        """Keeps a marker beside the checkpoints, which shows if the folder is deleted or moved.

        The folder's name proves nothing, since any write would make it anew.
        """
        folder, parent = self.context.folder, self.context.parent
        if folder and self.context.is_main:
            if parent and folder in parent.parents and not parent.exists():
                raise _gone(folder)
            own_folder(folder / "checkpoints", keep="*.ckpt")
            for stale in folder.glob("checkpoints/.in-use-*"):
                stale.unlink()
            write_text(marker := folder / f"checkpoints/.in-use-{uuid.uuid4().hex[:8]}", "")
            self._marker = marker
        try:
            if folder:
                self.storage.check_folder(folder / "checkpoints", self._marker)
            self._remove_retired()
            yield
            self._remove_retired()
        finally:
            self.check_folder()  # It also explains whatever has failed for lack of the folder.
            if self._marker:
                with suppress(OSError):
                    self._marker.unlink()
                    self._marker.parent.rmdir()  # It is empty if nothing was saved.

    def check_folder(self) -> None:
        if self._marker and not self._marker.exists():
            folder = self._marker.parent
            raise _gone(folder if folder.parent.exists() else folder.parent)

    def _users_parts(self) -> dict[str, Any]:
        is_users = re.compile("task|data|callback/.*").fullmatch
        return {name: part for name, part in self.shared.items() if is_users(name)}

    def _differences(self, state: dict[str, Any]) -> dict[str, list[states.Difference]]:
        """Of the task, only extra state may differ: DDP keeps its tensors alike."""
        weights = state["task"]["weights"]
        extra = {name: x for name, x in weights.items() if name.endswith("_extra_state")}
        state = state | {"task": {"weights": extra}}
        mains = self.runtime.broadcast_object(own := states.outline(state))
        found = {n: [*states.differences(state[n], own[n], mains.get(n))] for n in state}
        return {} if self.runtime.is_main else on_host({n: x for n, x in found.items() if x})

    def _remove_retired(self) -> None:
        if self.context.folder and self.context.is_main:
            checkpoints.remove_retired(self.context.folder)

    def _fetch(self, name: str, state: Any) -> Any:
        parameters: Any = dict(self.context.task.named_parameters(remove_duplicate=False))
        if name.startswith("optimizer/"):
            parameters = dict(enumerate(parameters_of([self.shared[name].optimizer])))
        return self.storage.fetch(state, parameters)


class TaskState(Stateful):
    def __init__(self, task: Task) -> None:
        self.task = task
        # What a tensor holds from the start is meant: -inf in a mask, or NaN for "not yet set".
        self._meant = _faults(task)

    def is_finite(self) -> bool:
        return _faults(self.task) <= self._meant

    def state_dict(self) -> dict[str, Any]:
        task = self.task
        return {
            "weights": dict(task.state_dict()),
            "frozen": [name for name, p in task.named_parameters() if not p.requires_grad],
            "frozen_modules": sorted(task.frozen_norm_layers),
            "eval_modules": [name for name, part in task.named_modules() if not part.training],
            "progress": task.trainer_progress.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        task = self.task
        load_weights(task, state["weights"])
        frozen = set(state["frozen"])
        for name, parameter in task.named_parameters():
            parameter.requires_grad_(name not in frozen)
        task.frozen_norm_layers = set(state["frozen_modules"])
        task.train()
        if state["eval_modules"] is not None:
            in_eval = set(state["eval_modules"])
            for name, part in task.named_modules():
                part.training = name not in in_eval
            task.trainer_progress.set(**state["progress"])


class ProgressState(Stateful):
    def __init__(self, context: Context) -> None:
        self.context = context

    def state_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self.context.progress), "metrics": self.context.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.context.metrics.update(state["metrics"])
        for field in dataclasses.fields(self.context.progress):
            if field.name in state:  # a field that was added since keeps its default
                setattr(self.context.progress, field.name, state[field.name])


def restore_callbacks(context: Context, saved: Checkpoint, storage: Storage) -> None:
    """Loads what an evaluation needs beside the weights."""
    parts: dict[str, Any] = {f"callback/{name}": x for name, x in context.callbacks.items()}
    parts["progress"] = ProgressState(context)
    parameters = dict(context.task.named_parameters(remove_duplicate=False))
    for name, state in saved.get("state", {}).items():
        if name in parts:
            parts[name].load_state_dict(storage.fetch(state, parameters))


def _faults(task: Task) -> set[tuple[str, str]]:
    """Each tensor with a NaN, and each parameter with an infinity, in this rank's rows."""
    found = {(name, "nan") for name, x in task.named_buffers() if _numbers(x).isnan().any()}
    for name, parameter in task.named_parameters():
        numbers = _numbers(local(parameter).detach())
        # A finite sum settles it, ten times faster.
        if not numbers.sum().isfinite() and not numbers.isfinite().all():
            found.add((name, "nan" if numbers.isnan().any() else "inf"))
    return found


def _numbers(tensor: Tensor) -> Tensor:
    """In a form that `isnan` takes."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.empty(0)
    if tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.float() if tensor.element_size() == 1 else tensor


def _gone(folder: Path) -> FolderGone:
    return FolderGone(
        f"{folder} was deleted or moved while the run was using it. If it was moved, continue it "
        "there with ckpt_path."
    )
