"""One way to build and step a scheduler, whichever convention it follows."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from torchbed.engine.containers import without_numpy
from torchbed.engine.contracts import Optimization
from torchbed.engine.timing import RunLength
from torchbed.utils.calls import accepts, build
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)

LENGTH_ARGUMENTS = ("total_steps", "num_training_steps")  # these get the run's length
UPDATE_ARGUMENTS = {"num_training_steps", "num_warmup_steps"}  # these plainly count updates
UNSCALED_RATE = "unscaled_lr"  # in a parameter group: its rate as the scheduler sees it


class Scheduler:
    """The task's scheduler is `inner`. It sets rates that are then scaled by `lr_scales`."""

    def __init__(self, optimization: Optimization, length: RunLength) -> None:
        self.optimizer, self.scales = optimization.optimizer, optimization.lr_scales
        given = optimization.scheduler
        factory = given if callable(given) else lambda optimizer: given
        self.total: int | None = None  # the steps that the scheduler spans, if it ends
        if any(accepts(factory, name) for name in LENGTH_ARGUMENTS):
            self.total = _length(optimization, length)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.inner = _build(factory, self.optimizer, self.total)
        _warn_of_lost_ratio(rates, self.optimizer)
        scale_rates(self.optimizer, self.scales)
        state = self.inner.state_dict()
        self._functions = {name: x for name, x in state.items() if inspect.isfunction(x)}

        # timm's plateau holds one of torch's, and leaves most of it out of its own state.
        self._plateau = getattr(self.inner, "lr_scheduler", self.inner)
        needs_score = "metrics" in inspect.signature(self._plateau.step).parameters
        self.mode: Any = getattr(self._plateau, "mode", "min") if needs_score else None
        self.total = self.total or getattr(self.inner, "total_steps", None)
        arguments = _arguments(factory, self.inner)
        self.names_updates = optimization.interval == "auto" and bool(arguments & UPDATE_ARGUMENTS)
        self.interval = self._choose_interval(optimization.interval, arguments)

    def step(self, count: int, *score: float) -> None:
        """`count` includes this step."""
        with self._unscaled():
            if not hasattr(self.inner, "step_update"):
                self.inner.step(*score)
            elif self.inner.t_in_epochs:  # timm's are told where the run stands
                self.inner.step(count, *score)
            else:
                self.inner.step_update(count, *score)

    def state_dict(self) -> dict[str, Any]:
        """Less the functions that it was built with, which a checkpoint can't load safely."""
        state = self.inner.state_dict()
        unchanged = [name for name, value in self._functions.items() if state.get(name) is value]
        state = {name: value for name, value in state.items() if name not in unchanged}
        if self._plateau is not self.inner:
            state["lr_scheduler"] = self._plateau.state_dict()
        return without_numpy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = {**self.inner.state_dict(), **state}
        if self._plateau is not self.inner and "lr_scheduler" in state:
            self._plateau.load_state_dict(state.pop("lr_scheduler"))
        self.inner.load_state_dict(state)

    def _choose_interval(self, asked: str, arguments: set[str]) -> str:
        if self.mode:
            return "epoch"
        if asked != "auto":
            return asked
        if hasattr(self.inner, "t_in_epochs"):
            return "epoch" if self.inner.t_in_epochs else "step"
        if self.total or self.names_updates or isinstance(self.inner, lr_scheduler.CyclicLR):
            return "step"
        for name in sorted(name for name in arguments if name.endswith("_steps"))[:1]:
            log.warning(
                "%s has a `%s`, but steps once per epoch. Say what it counts: "
                "model.scheduler_interval=step or epoch, or Optimization(interval=...).",
                type(self.inner).__name__,
                name,
            )
        return "epoch"

    @contextmanager
    def _unscaled(self) -> Iterator[None]:
        if self.scales:
            for group, scale in zip(self.optimizer.param_groups, self.scales, strict=True):
                is_untouched = not scale or group["lr"] == group[UNSCALED_RATE] * scale
                group["lr"] = group[UNSCALED_RATE] if is_untouched else group["lr"] / scale
        yield
        scale_rates(self.optimizer, self.scales)


def scale_rates(optimizer: Optimizer, scales: Any) -> None:
    if not scales:
        return
    if len(scales) != len(optimizer.param_groups):
        raise UsageError("Optimization's lr_scales needs one entry for each parameter group.")
    for group, scale in zip(optimizer.param_groups, scales, strict=True):
        if group["lr"] is None:
            raise UsageError("This optimizer chooses its own rate, so lr_scale can't scale it.")
        group[UNSCALED_RATE], group["lr"] = group["lr"], group["lr"] * scale


def _length(optimization: Optimization, length: RunLength) -> int:
    total = length.epochs if optimization.interval == "epoch" else length.steps
    if total is None:
        raise UsageError(
            "The scheduler needs the run's length, which is unknown with this data and "
            "these limits. Set trainer.max_steps."
        )
    return total if optimization.interval == "epoch" else max(total // optimization.every, 1)


def _build(factory: Any, optimizer: Optimizer, total: int | None) -> Any:
    lengths = dict.fromkeys(LENGTH_ARGUMENTS, total)
    if "optimizer" in list(inspect.signature(factory).parameters)[1:]:
        built = build("model.scheduler", factory, optimizer=optimizer, **lengths)
    else:
        built = build("model.scheduler", factory, optimizer, **lengths)
    return built[0] if isinstance(built, tuple) else built  # timm's factory adds the epochs


def _arguments(factory: Any, scheduler: Any) -> set[str]:
    """The factory's, and those bound to a LambdaLR's functions, in case a lambda hid the first."""
    bound = [getattr(each, "keywords", {}) for each in getattr(scheduler, "lr_lambdas", ())]
    return set(inspect.signature(factory).parameters).union(*bound)


def _warn_of_lost_ratio(before: list[Any], optimizer: Optimizer) -> None:
    after = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    if any(rate != before[0] for rate in before) and all(rate == after[0] for rate in after):
        log.warning(
            "The scheduler has replaced the parameter groups' own rates by one. To keep their "
            "ratio, use model.lr_scale, or give a group an `lr_scale` instead of an `lr`."
        )
