"""An optimizer with its learning rate schedule: when that steps, and how the two resume."""

import inspect
import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import lr_scheduler

from torchbed import extras, migrate
from torchbed.engine.callback import Stateful
from torchbed.engine.containers import without_numpy
from torchbed.engine.optim import inner_optimizers, load_optimizer_state, parameters_of
from torchbed.engine.progress import Progress, RunLength
from torchbed.engine.task import Optimization
from torchbed.utils.calls import accepts, build
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import Monitor

log = logging.getLogger(__name__)

LENGTH_ARGUMENTS = ("total_steps", "num_training_steps")  # These get the run's length.
UPDATE_ARGUMENTS = {*LENGTH_ARGUMENTS, "num_warmup_steps"}  # These count updates.
# torch's docs step these once per epoch. Those that take functions or schedulers count anything.
BY_EPOCH = {"StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR", "PolynomialLR"}
BY_EPOCH |= {"CosineAnnealingLR", "CosineAnnealingWarmRestarts", "SWALR"}
SCORES_SO_FAR = {"best", "num_bad_epochs"}  # in the state of a scheduler that waits for a plateau
UNSCALED_RATE = "unscaled_lr"  # In a parameter group, this is its rate before `lr_scales`.
SET_BY_SCHEDULERS = ("lr", "initial_lr", "max_lr", "min_lr", UNSCALED_RATE, "betas", "momentum")


class Scheduler:
    """A scheduler with torch's conventions. An extra wraps one that has others in a subclass."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def interval(self) -> str | None:
        """After what it steps, if its class or a signature says so."""
        kind = type(self.inner)
        functions = [kind, *getattr(self.inner, "lr_lambdas", ())]
        if isinstance(self.inner, lr_scheduler.CyclicLR) or any(map(_counts_updates, functions)):
            return "step"
        is_known = kind.__name__ in BY_EPOCH and kind.__module__.startswith("torch.")
        return "epoch" if is_known or self.mode() else None

    def mode(self) -> str | None:
        """ "min" or "max" for a scheduler that takes a score, such as `ReduceLROnPlateau`."""
        takes_score = "metrics" in inspect.signature(self.inner.step).parameters
        return getattr(self.inner, "mode", "min") if takes_score else None

    def step(self, count: int, *score: float) -> None:
        """`count` includes this step."""
        self.inner.step(*score)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state)


class Schedule(Stateful):
    def __init__(self, optimization: Optimization, length: RunLength, progress: Progress) -> None:
        self.optimization, self.optimizer = optimization, optimization.optimizer
        self.length, self.progress = length, progress
        self.scheduler: Scheduler | None = None
        self.interval: str | None = None  # "step" or "epoch"
        self.monitor: Monitor | None = None  # for a scheduler that takes a score
        self.total: int | None = None  # the scheduler's steps over the run, if it ends
        self.count = 0  # the scheduler's steps so far
        if optimization.scheduler:
            self._build_scheduler(optimization.scheduler)
        self._scale_rates()
        # A resumed run compares these with the saved ones, to find the settings that have changed.
        groups = self.optimizer.param_groups
        self._initial_groups = without_numpy([dict(group, params=None) for group in groups])
        self._initial_scheduler = _as_text(state := self._scheduler_state())
        self._before_scores = {name: state[name] for name in state.keys() & SCORES_SO_FAR}

    def check_and_describe(self) -> None:
        """It comes after loading, since a resumed run keeps its interval."""
        objective, every = self.optimization.objective, self.optimization.every
        if every > (self.length.steps or every):
            log.warning("The run ends before %s has had a turn. Lower its `every`.", objective)
        if not self.scheduler:
            return
        name, keys = (
            self._scheduler_class(),
            "model.scheduler_interval, or Optimization(interval=...)",
        )
        if not self.interval:
            raise UsageError(f"Does {name} count updates or epochs? Say step or epoch with {keys}.")
        when = "update" if self.interval == "step" else "epoch"
        if self.monitor and self.interval == "step":
            when = "validation"
            if not self.monitor.on_validation:
                raise UsageError(
                    f"{name} watches {self.monitor.name}, which is known only once per epoch. "
                    f"Watch a val/ metric, or say epoch with {keys}."
                )
        whose = f" of {objective}" if objective else ""
        span = f", for {self.total:,} {when}s" if self.total else ""
        log.info("%s%s steps after every %s%s.", name, whose, when, span)
        run = (self.length.steps or 0) // every if self.interval == "step" else self.length.epochs
        if self.total and self.total < (run or 0):
            log.warning("%s ends before the run's %d %ss. Its last rate stays.", name, run, when)

    def before_update(self) -> None:
        """Takes the step that belongs to the previous update."""
        step, is_due = self.progress.step, self.interval == "step" and not self.monitor
        if is_due and step > 0 and step % self.optimization.every == 0:
            self._advance()

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        if self.monitor and self.interval == "step":
            self._advance(metrics.get(str(self.monitor.name), math.nan))

    def after_epoch(self, metrics: Mapping[str, float]) -> None:
        progress = self.progress
        was_validated = progress.validated_step > progress.step - progress.step_in_epoch
        if self.interval == "epoch" and not self.monitor:
            self._advance()
        elif (
            self.interval == "epoch"
            and self.monitor
            and (was_validated or not self.monitor.on_validation)
        ):
            self._advance(metrics.get(str(self.monitor.name), math.nan))

    def forget_validation(self) -> None:
        """A plateau keeps its rate, and waits anew for a score to beat."""
        if self.scheduler and self.monitor and self.monitor.on_validation:
            self.scheduler.load_state_dict(self.scheduler.state_dict() | self._before_scores)

    def state_dict(self) -> dict[str, Any]:
        dtypes = [str(parameter.dtype) for parameter in parameters_of([self.optimizer])]
        inner = {name: x.state_dict() for name, x in inner_optimizers(self.optimizer).items()}
        own = {"optimizer": self.optimizer.state_dict(), "inner": inner, "dtypes": dtypes}
        return own | self._own_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A setting that differs from the saved run's wins over the saved value."""
        state = migrate.schedule(state, self._own_state(), self.progress.step)
        self._load_optimizers(state)
        changed_options = self._apply_new_options(state["initial_groups"])
        if state["scheduler_class"] != self._scheduler_class():
            self._start_new_scheduler()
            return
        if not self.scheduler:
            return
        is_stated_alike = state["stated_interval"] == self.optimization.interval
        if not self.interval or (self.monitor and is_stated_alike):
            self.interval = state["interval"]
        self.count = self._count_now(state)
        changed = _differences(self._initial_scheduler, state["initial_scheduler"])
        is_new = changed or "lr" in changed_options or self.count != state["count"]
        if is_new and not self.monitor:  # The scores that a plateau has seen can't be replayed.
            log.info("The schedule changed: the learning rate follows the new one from here.")
            self._replay()
        else:
            kept = {name: x for name, x in state["scheduler"].items() if name not in changed}
            self.scheduler.load_state_dict({**self.scheduler.state_dict(), **kept})

    def _load_optimizers(self, state: dict[str, Any]) -> None:
        optimizer, inner = self.optimizer, inner_optimizers(self.optimizer)
        linked = [each for each in inner.values() if each.param_groups is optimizer.param_groups]
        for name in inner.keys() & state.get("inner", {}).keys():
            load_optimizer_state(inner[name], state["inner"][name], None)
        load_optimizer_state(optimizer, state["optimizer"], state["dtypes"])
        for each in linked:  # Loading has given each a list of its own.
            each.param_groups = optimizer.param_groups

    def _build_scheduler(self, given: Any) -> None:
        optimization, optimizer = self.optimization, self.optimizer
        factory = given if callable(given) else lambda optimizer: given
        if any(accepts(factory, name) for name in LENGTH_ARGUMENTS):
            by_epoch = optimization.interval == "epoch"
            if (total := self.length.epochs if by_epoch else self.length.steps) is None:
                raise UsageError(
                    "The scheduler needs the run's length, which is unknown with this data and "
                    "these limits. Set trainer.max_steps."
                )
            self.total = total if by_epoch else max(total // optimization.every, 1)
        rates = {repr(group["lr"]) for group in optimizer.param_groups}
        offered = dict.fromkeys(LENGTH_ARGUMENTS, self.total)
        if "optimizer" in list(inspect.signature(factory).parameters)[1:]:
            inner = build("model.scheduler", factory, optimizer=optimizer, **offered)
        else:
            inner = build("model.scheduler", factory, optimizer, **offered)
        self.scheduler = scheduler = extras.wrap("wrap_scheduler", Scheduler(inner))
        self.total = self.total or getattr(scheduler.inner, "total_steps", None)
        self._functions = {n: x for n, x in scheduler.state_dict().items() if inspect.isfunction(x)}
        if mode := scheduler.mode():
            self.monitor = Monitor(optimization.monitor or "loss", mode, "model.scheduler_monitor")
        if optimization.interval != "auto":
            self.interval = optimization.interval
        else:
            self.interval = "step" if _counts_updates(factory) else scheduler.interval()
        after = {repr(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups}
        if len(rates) > 1 and len(after) == 1:
            log.warning(
                "The scheduler has replaced the parameter groups' own rates by one. To keep their "
                "ratio, use model.lr_scale, or give a group an `lr_scale` instead of an `lr`."
            )

    def _advance(self, *score: float) -> None:
        self.count += 1
        if not self.scheduler or self.count >= (self.total or math.inf):
            return
        for group, scale in zip(self.optimizer.param_groups, self.optimization.lr_scales or ()):  # noqa: B905
            is_untouched = not scale or group["lr"] == group[UNSCALED_RATE] * scale
            group["lr"] = group[UNSCALED_RATE] if is_untouched else group["lr"] / scale
        if self.count == 1:  # torch warns if the first update was skipped, or is yet to come.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step(self.count, *score)
        else:
            self.scheduler.step(self.count, *score)
        self._scale_rates()

    def _scale_rates(self) -> None:
        if not (scales := self.optimization.lr_scales):
            return
        if len(scales) != len(self.optimizer.param_groups):
            raise UsageError("Optimization's lr_scales needs one entry for each parameter group.")
        for group, scale in zip(self.optimizer.param_groups, scales, strict=True):
            if group["lr"] is None:
                raise UsageError("This optimizer chooses its own rate, so lr_scale can't scale it.")
            group[UNSCALED_RATE], group["lr"] = group["lr"], group["lr"] * scale

    def _own_state(self) -> dict[str, Any]:
        return {
            "scheduler": self._scheduler_state(),
            "scheduler_class": self._scheduler_class(),
            "count": self.count,
            "interval": self.interval,
            "stated_interval": self.optimization.interval,
            "steps_per_epoch": self.length.steps_per_epoch,
            "initial_groups": self._initial_groups,
            "initial_scheduler": self._initial_scheduler,
        }

    def _scheduler_state(self) -> dict[str, Any]:
        """It leaves out the functions that it was built with, which a checkpoint can't hold."""
        state = self.scheduler.state_dict() if self.scheduler else {}
        return without_numpy(
            {n: x for n, x in state.items() if x is not self._functions.get(n, ...)}
        )

    def _scheduler_class(self) -> str | None:
        return type(self.scheduler.inner).__name__ if self.scheduler else None

    def _apply_new_options(self, saved_groups: list[dict[str, Any]]) -> set[str]:
        """Sets the optimizer's options that differ from the saved run's, and names them."""
        changed = set()
        groups = zip(self.optimizer.param_groups, self._initial_groups, saved_groups, strict=True)
        for group, now, then in groups:
            for name in _differences(_as_text(now), _as_text(then)):
                changed.add(name)
                # A new rate keeps the reductions that a plateau has made.
                is_reduced = name == "lr" and self.monitor and then["lr"]
                group[name] = now[name] * (group["lr"] / then["lr"]) if is_reduced else now[name]
        return changed

    def _start_new_scheduler(self) -> None:
        """Keeps the optimizer's state, with the rates that this scheduler would have reached."""
        before = self.optimizer.param_groups[0]["lr"]
        for group, initial in zip(self.optimizer.param_groups, self._initial_groups, strict=True):
            for name in SET_BY_SCHEDULERS:
                group.pop(name, None)
            group.update({name: x for name, x in initial.items() if name not in group})
        if self.interval and not self.monitor:
            self.count = self._count_by_progress()
            self._replay()
        now = self.optimizer.param_groups[0]["lr"]
        log.info("With the new scheduler, the learning rate goes from %.3g to %.3g.", before, now)

    def _count_now(self, state: dict[str, Any]) -> int:
        """The saved count, in the steps that the scheduler takes now."""
        if state["interval"] != self.interval:
            return self._count_by_progress()
        # Another batch size changes an epoch's updates, but not how far the run has come.
        count, now, then = state["count"], self.length.steps_per_epoch, state["steps_per_epoch"]
        spans_run = self.interval == "step" and self.total and self.length.ends_by_epochs
        # The count is one less than the updates.
        return max(round((count + 1) * now / then) - 1, 0) if spans_run and now and then else count

    def _count_by_progress(self) -> int:
        by_step = max(self.progress.step - 1, 0) // self.optimization.every
        return by_step if self.interval == "step" else self.progress.full_epochs

    def _replay(self) -> None:
        """Steps the new scheduler from the start to where the run stands."""
        for group, initial in zip(self.optimizer.param_groups, self._initial_groups, strict=True):
            # It resets only the rates, since some optimizers keep their own state in the groups.
            group.update({name: initial[name] for name in ("lr", UNSCALED_RATE) if name in initial})
        count, self.count = self.count, 0
        with warnings.catch_warnings(action="ignore"):  # torch expects the optimizer to step too.
            for _ in range(count):
                self._advance()


def _counts_updates(function: Any) -> bool:
    return not UPDATE_ARGUMENTS.isdisjoint(inspect.signature(function).parameters)


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    return [name for name in now if now[name] != then.get(name, now[name])]
