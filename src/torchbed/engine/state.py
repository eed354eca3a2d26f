"""A run's state: named parts, each with `state_dict` and `load_state_dict`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from torchbed.engine import checkpoint, rng
from torchbed.engine.containers import on_host
from torchbed.engine.contracts import Context, Stateful, Task
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import Diverged


class State:
    """`shared` parts are alike on all ranks, `own` parts are saved for each."""

    def __init__(
        self,
        context: Context,
        runtime: Runtime,
        seed: int,
        shared: dict[str, Any],
        own: dict[str, Any],
    ) -> None:
        self.context, self.runtime, self.seed = context, runtime, seed
        self.shared = {"task": _TaskState(context.task), "progress": _Progress(context), **shared}
        self.own = own
        self._idle: dict[str, Any] = {}  # of loggers that are off for now, and whose files remain

    def save(self, path: Path, evaluation_weights: Mapping[str, Tensor]) -> None:
        task, progress = self.context.task, self.context.progress
        if self.runtime.largest(not _is_finite(task))[0]:
            raise Diverged(f"The weights are no longer finite after step {progress.step}.")
        own = {name: part.state_dict() for name, part in self.own.items()}
        ranks = self.runtime.gather({**on_host(own), "rng": rng.get_state(self.runtime.device)})
        if self.runtime.is_main:
            parts = {name: part.state_dict() for name, part in self.shared.items()}
            state, evaluation_weights = on_host((parts, evaluation_weights))
            contents = {
                "format_version": checkpoint.FORMAT_VERSION,
                "revision": checkpoint.REVISION,
                "config": self.context.config,
                # Tensors that stand in both places are written once.
                "state_dict": {**state["task"]["weights"], **evaluation_weights},
                "epoch": max(progress.epoch, 0),
                "global_step": progress.step,
                "seed": self.seed,
                "spec": task.spec,
                "state": state | self._idle,
                "ranks": ranks,
            }
            checkpoint.write(contents, path)
        self.runtime.barrier()

    def load(self, contents: checkpoint.Checkpoint) -> None:
        """A part that the checkpoint lacks, such as a new callback, starts afresh."""
        for name, state in contents["state"].items():
            if name in self.shared:
                self.shared[name].load_state_dict(state)
            elif name.startswith("logger/"):
                self._idle[name] = state
        requests = self.context.progress.stop_requests
        requests[:] = [name for name in requests if f"callback/{name}" in self.shared]
        own = self._own_state(contents) or contents["ranks"][0]
        for name, part in self.own.items():
            part.load_state_dict(own[name])

    def seed_ranks(self, contents: checkpoint.Checkpoint | None) -> None:
        """Gives each rank randomness of its own, where possible as it was saved."""
        runtime = self.runtime
        seed = rng.derive(self.seed, "model", runtime.rank, self.context.progress.step)
        rng.seed_everything(seed, runtime.device)
        if contents and (own := self._own_state(contents)):
            rng.set_state(own["rng"], runtime.device)

    def _own_state(self, contents: checkpoint.Checkpoint) -> dict[str, Any] | None:
        ranks = contents["ranks"]
        return ranks[self.runtime.rank] if len(ranks) == self.runtime.world_size else None


class _TaskState(Stateful):
    def __init__(self, task: Task) -> None:
        self.task = task

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": dict(self.task.state_dict()),
            "frozen": [name for name, p in self.task.named_parameters() if not p.requires_grad],
            "frozen_modules": sorted(self.task.frozen_modules),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        checkpoint.load_weights(self.task, state["weights"])
        for name, parameter in self.task.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        self.task.frozen_modules = set(state["frozen_modules"])


class _Progress(Stateful):
    def __init__(self, context: Context) -> None:
        self.context = context

    def state_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self.context.progress), "metrics": self.context.metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.context.metrics.update(state["metrics"])
        for field in dataclasses.fields(self.context.progress):
            setattr(self.context.progress, field.name, state[field.name])


def _is_finite(task: Task) -> bool:
    # A buffer may hold infinities on purpose, as an attention mask does.
    return all(parameter.isfinite().all() for parameter in task.parameters()) and not any(
        buffer.isnan().any() for buffer in task.buffers()
    )
