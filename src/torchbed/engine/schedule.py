"""An optimizer with its learning-rate schedule, and how the two continue from a checkpoint."""

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from inspect import isfunction
from typing import Any

import torch
from torch.optim import SGD, Optimizer, lr_scheduler

from torchbed.engine.contracts import Optimization, Stateful, Task
from torchbed.engine.optimizer_state import load_optimizer_state
from torchbed.engine.timing import RunLength
from torchbed.utils.calls import accepts, build
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import Monitor, infer_mode
from torchbed.utils.nested import nodes

log = logging.getLogger(__name__)


def make_schedules(task: Task, length: RunLength) -> list["Schedule"]:
    returned = task.configure_optimizers()
    entries = returned if isinstance(returned, Sequence) else [returned]
    if not entries or not all(isinstance(each, Optimization | Optimizer) for each in entries):
        raise UsageError(
            "configure_optimizers must return an optimizer, an Optimization(optimizer, scheduler), "
            "or a list of these."
        )
    return [
        Schedule(each if isinstance(each, Optimization) else Optimization(each), length)
        for each in entries
    ]


class Schedule(Stateful):
    def __init__(self, optimization: Optimization, length: RunLength) -> None:
        self.optimizer, self.objective = optimization.optimizer, optimization.objective
        self.length = length
        self.scheduler: Any = None
        self.interval: str | None = None
        self.monitor: Monitor | None = None
        self.total: int | None = None  # the steps that the scheduler spans, if it ends
        self.count = 0  # the scheduler's steps so far
        self._functions: dict[str, Any] = {}  # in the new scheduler's state
        if optimization.scheduler:
            self._build_scheduler(optimization.scheduler, optimization)
        self._create_momentum_buffers()
        # To tell, when the run is continued, which settings were changed.
        self._initial = [dict(group, params=None) for group in self.optimizer.param_groups]
        self._initial_scheduler = _as_text(self._scheduler_state())

    def _build_scheduler(self, factory: Any, optimization: Optimization) -> None:
        if accepts(factory, "total_steps"):
            by_epoch = optimization.interval == "epoch"
            self.total = self.length.epochs if by_epoch else self.length.steps
            if self.total is None:
                raise UsageError(
                    "The scheduler needs the run's length, which is unknown with this data and "
                    "these limits. Set trainer.max_steps."
                )
        self.scheduler = build("model.scheduler", factory, self.optimizer, total_steps=self.total)
        self._functions = {k: x for k, x in self.scheduler.state_dict().items() if isfunction(x)}
        self.interval = optimization.interval
        if optimization.interval == "auto":
            spans_run = self.total is not None or hasattr(self.scheduler, "total_steps")
            is_cyclic = isinstance(self.scheduler, lr_scheduler.CyclicLR)
            self.interval = "step" if spans_run or is_cyclic else "epoch"
        self.total = self.total or getattr(self.scheduler, "total_steps", None)
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.interval = "epoch"
            mode: Any = self.scheduler.mode
            self.monitor = Monitor(optimization.monitor or "loss", mode, "model.scheduler_monitor")
            if (better := infer_mode(optimization.monitor or "loss")) not in (None, mode):
                raise UsageError(
                    f"To watch {self.monitor.name}, set model.scheduler.mode={better}."
                )

    def _create_momentum_buffers(self) -> None:
        """Fused SGD fails when some buffers start late: after unfreezing or a skipped step."""
        if not isinstance(self.optimizer, SGD):
            return
        for group in self.optimizer.param_groups:
            if group["fused"] and group["momentum"] and not group["dampening"]:
                for parameter in group["params"]:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def advance(self, *score: float) -> None:
        self.count += 1
        if self.total is None or self.count < self.total:
            self.scheduler.step(*score)

    def end_epoch(self, metrics: dict[str, float], was_validated: bool) -> None:
        if self.monitor is None:
            self.advance()
        elif was_validated or not self.monitor.on_validation:
            self.advance(metrics[str(self.monitor.name)])

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler_state(),
            "count": self.count,
            "steps_per_epoch": self.length.steps_per_epoch,
            "initial_groups": self._initial,
            "initial_scheduler": self._initial_scheduler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A setting that differs from the saved run's wins over the saved value."""
        load_optimizer_state(self.optimizer, state["optimizer"])
        self.count = self._in_present_steps(state["count"], state.get("steps_per_epoch"))
        changed_options = self._apply_new_options(state["initial_groups"])
        if not self.scheduler:
            return
        changed = _differences(self._initial_scheduler, state["initial_scheduler"])
        is_new = changed or "lr" in changed_options or self.count != state["count"]
        can_replay = self.monitor is None  # the scores that a plateau saw are gone
        if can_replay and is_new:
            log.info("The schedule changed: the learning rate follows the new one from here.")
            self._replay()
        elif can_replay and self._has_other_milestones(state):
            log.warning(
                "Since it was first continued, this run has applied each milestone's decay more "
                "than once. From here the rates are the schedule's; train anew to be exact."
            )
            self._replay()
        else:
            kept = {name: x for name, x in state["scheduler"].items() if name not in changed}
            self.scheduler.load_state_dict({**self.scheduler.state_dict(), **kept})

    def _scheduler_state(self) -> dict[str, Any]:
        """Less the functions that it was built with, which a checkpoint can't load safely."""
        state = self.scheduler.state_dict() if self.scheduler else {}
        unchanged = [name for name, value in self._functions.items() if state.get(name) is value]
        return {name: value for name, value in state.items() if name not in unchanged}

    def _apply_new_options(self, initial_then: list[dict[str, Any]]) -> set[str]:
        """Sets the optimizer's options that differ from the saved run's, and names them."""
        changed = set()
        groups = zip(self.optimizer.param_groups, self._initial, initial_then, strict=True)
        for group, now, then in groups:
            for name in _differences(_as_text(now), _as_text(then)):
                changed.add(name)
                # A new rate keeps the reductions that a plateau has made.
                reduction = group["lr"] / then["lr"] if name == "lr" and self.monitor else None
                group[name] = now[name] * reduction if reduction else now[name]
        return changed

    def _in_present_steps(self, count: int, per_epoch_then: int | None) -> int:
        """Another batch size changes an epoch's updates, but not how far the run has come."""
        per_epoch, spans_run = self.length.steps_per_epoch, self.interval == "step" and self.total
        if not (spans_run and self.length.ends_by_epochs and per_epoch and per_epoch_then):
            return count
        return max(round((count + 1) * per_epoch / per_epoch_then) - 1, 0)  # count is step - 1

    def _has_other_milestones(self, state: dict[str, Any]) -> bool:
        """The first release doubled MultiStepLR's counts each time that a run was continued."""
        return _milestones(state["scheduler"]) != _milestones(self.scheduler.state_dict())

    def _replay(self) -> None:
        """Steps the new scheduler from the start to where the run stands."""
        for group, initial in zip(self.optimizer.param_groups, self._initial, strict=True):
            group.update(initial, params=group["params"])
        count, self.count = self.count, 0
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer
            for _ in range(count):
                self.advance()


def _milestones(state: dict[str, Any]) -> list[Any]:
    """Those of each MultiStepLR in a scheduler's state, also inside other schedulers."""
    found = [node.get("milestones") for _, node in nodes(state)]
    return [milestones for milestones in found if isinstance(milestones, Counter)]


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    return [name for name in now if now[name] != then.get(name, now[name])]
