"""An optimizer with its learning-rate schedule, and how the two continue from a checkpoint."""

import logging
import math
import warnings
from typing import Any

from torchbed import migrate
from torchbed.engine.containers import without_numpy
from torchbed.engine.contracts import Optimization, Progress, Stateful
from torchbed.engine.optim.scheduler import UNSCALED_RATE, Scheduler, scale_rates
from torchbed.engine.optim.state import load_optimizer_state, optimizer_state
from torchbed.engine.timing import RunLength
from torchbed.utils.monitor import Monitor

log = logging.getLogger(__name__)

# In an optimizer's groups. OneCycle also cycles the momentum.
SET_BY_SCHEDULERS = ("lr", "initial_lr", "max_lr", "min_lr", UNSCALED_RATE, "betas", "momentum")


class Schedule(Stateful):
    def __init__(self, optimization: Optimization, length: RunLength, progress: Progress) -> None:
        self.optimizer, self.objective = optimization.optimizer, optimization.objective
        self.every, self.length, self.progress = optimization.every, length, progress
        self.scheduler = Scheduler(optimization, length) if optimization.scheduler else None
        self.interval = self.scheduler and self.scheduler.interval
        self.monitor: Monitor | None = None
        self.count = 0  # the scheduler's steps so far
        if not self.scheduler:
            scale_rates(self.optimizer, optimization.lr_scales)
        elif mode := self.scheduler.mode:
            self.monitor = Monitor(optimization.monitor or "loss", mode, "model.scheduler_monitor")
        # To tell, when the run is continued, which settings were changed.
        groups = self.optimizer.param_groups
        self._initial = without_numpy([dict(group, params=None) for group in groups])
        self._initial_scheduler = _as_text(self._scheduler_state())

    def describe(self) -> str:
        assert self.scheduler
        when = "update" if self.interval == "step" else "epoch"
        whose = f" of {self.objective}" if self.objective else ""
        span = f", over {self.scheduler.total:,}" if self.scheduler.total else ""
        return f"{type(self.scheduler.inner).__name__}{whose} steps after every {when}{span}."

    def advance(self, *score: float) -> None:
        assert self.scheduler
        self.count += 1
        if self.count == 1:  # torch warns if the first update was skipped, or is yet to come
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self._step(*score)
        else:
            self._step(*score)

    def end_epoch(self, metrics: dict[str, float], was_validated: bool) -> None:
        if self.monitor is None:
            self.advance()
        elif was_validated or not self.monitor.on_validation:
            self.advance(metrics.get(str(self.monitor.name), math.nan))

    def state_dict(self) -> dict[str, Any]:
        return {**optimizer_state(self.optimizer), **self._schedule_state()}

    def _schedule_state(self) -> dict[str, Any]:
        return {
            "scheduler": self._scheduler_state(),
            "scheduler_class": self._scheduler_class(),
            "count": self.count,
            "interval": self.interval,
            "steps_per_epoch": self.length.steps_per_epoch,
            "initial_groups": self._initial,
            "initial_scheduler": self._initial_scheduler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A setting that differs from the saved run's wins over the saved value."""
        counts_updates = bool(self.scheduler and self.scheduler.names_updates)
        state = migrate.schedule(state, self._schedule_state(), counts_updates)
        load_optimizer_state(self.optimizer, state)
        changed_options = self._apply_new_options(state["initial_groups"])
        if state["scheduler_class"] != self._scheduler_class():
            self._start_scheduler_here()
            return
        if not self.scheduler:
            return
        self.count = self._present_count(state, self.scheduler)
        changed = _differences(self._initial_scheduler, state["initial_scheduler"])
        is_new = changed or "lr" in changed_options or self.count != state["count"]
        can_replay = self.monitor is None  # the scores that a plateau saw are gone
        if can_replay and is_new:
            log.info("The schedule changed: the learning rate follows the new one from here.")
            self._replay()
        else:
            kept = {name: x for name, x in state["scheduler"].items() if name not in changed}
            self.scheduler.load_state_dict(kept)

    def _step(self, *score: float) -> None:
        if self.scheduler and self.count < (self.scheduler.total or math.inf):
            self.scheduler.step(self.count, *score)

    def _scheduler_state(self) -> dict[str, Any]:
        return self.scheduler.state_dict() if self.scheduler else {}

    def _scheduler_class(self) -> str | None:
        return type(self.scheduler.inner).__name__ if self.scheduler else None

    def _start_scheduler_here(self) -> None:
        """Leaves the optimizer's state, with the rates that this scheduler would have reached."""
        before = self.optimizer.param_groups[0]["lr"]
        for group, initial in zip(self.optimizer.param_groups, self._initial, strict=True):
            for name in SET_BY_SCHEDULERS:
                group.pop(name, None)
            group.update({name: x for name, x in initial.items() if name not in group})
        if self.scheduler and not self.monitor:
            self.count = self._count_by_progress()
            self._replay()
        now = self.optimizer.param_groups[0]["lr"]
        log.info("With the new scheduler, the learning rate goes from %.3g to %.3g.", before, now)

    def _count_by_progress(self) -> int:
        by_step = max(self.progress.step - 1, 0) // self.every
        return by_step if self.interval == "step" else self.progress.full_epochs

    def _apply_new_options(self, initial_then: list[dict[str, Any]]) -> set[str]:
        """Sets the optimizer's options that differ from the saved run's, and names them."""
        changed = set()
        groups = zip(self.optimizer.param_groups, self._initial, initial_then, strict=True)
        for group, now, then in groups:
            for name in _differences(_as_text(now), _as_text(then)):
                changed.add(name)
                # A new rate keeps the reductions that a plateau has made.
                is_reduced = name == "lr" and self.monitor and then["lr"]
                group[name] = now[name] * (group["lr"] / then["lr"]) if is_reduced else now[name]
        return changed

    def _present_count(self, state: dict[str, Any], scheduler: Scheduler) -> int:
        """The saved count, in the steps that the scheduler takes now."""
        if state["interval"] not in (self.interval, None):
            return self._count_by_progress()
        # Another batch size changes an epoch's updates, but not how far the run has come.
        count, per_epoch = state["count"], self.length.steps_per_epoch
        spans_run = self.interval == "step" and scheduler.total and self.length.ends_by_epochs
        if not (spans_run and per_epoch and (per_epoch_then := state["steps_per_epoch"])):
            return count
        return max(round((count + 1) * per_epoch / per_epoch_then) - 1, 0)  # count is step - 1

    def _replay(self) -> None:
        """Steps the new scheduler from the start to where the run stands."""
        for group, initial in zip(self.optimizer.param_groups, self._initial, strict=True):
            # Only the rates: some optimizers keep their own state in the groups.
            group.update({name: initial[name] for name in ("lr", UNSCALED_RATE) if name in initial})
        count, self.count = self.count, 0
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer
            for _ in range(count):
                self.advance()


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    return [name for name in now if now[name] != then.get(name, now[name])]
