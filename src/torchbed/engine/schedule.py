"""An optimizer with its learning-rate schedule, and how the two continue from a checkpoint."""

import inspect
import logging
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, lr_scheduler

from torchbed.engine.contracts import Optimization, Stateful
from torchbed.utils.calls import accepts, build
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import Monitor, infer_mode
from torchbed.utils.nested import nodes

log = logging.getLogger(__name__)


class Length(NamedTuple):
    """Of the run, as far as it is known."""

    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None
    ends_by_epochs: bool


class Schedule(Stateful):
    def __init__(self, plan: Optimization, length: Length) -> None:
        self.optimizer, self.objective, self.length = plan.optimizer, plan.objective, length
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.scheduler: Any = None
        self.interval: str | None = None
        self.monitor: Monitor | None = None
        self.total: int | None = None
        self.count = 0
        if plan.scheduler:
            self._build_scheduler(plan.scheduler, plan)
        self._prepare_optimizer()
        self._initial = [dict(group, params=None) for group in self.optimizer.param_groups]
        self._initial_scheduler = _as_text(self.scheduler.state_dict() if self.scheduler else {})

    def _build_scheduler(self, factory: Any, plan: Optimization) -> None:
        if accepts(factory, "total_steps"):
            self.total = self.length.epochs if plan.interval == "epoch" else self.length.steps
            if self.total is None:
                raise UsageError(
                    "The scheduler needs the run's length, which is unknown with this data and "
                    "these limits. Set trainer.max_steps."
                )
        self.scheduler = build("model.scheduler", factory, self.optimizer, total_steps=self.total)
        by_step = hasattr(self.scheduler, "total_steps") or self.total is not None
        by_step = by_step or isinstance(self.scheduler, lr_scheduler.CyclicLR)
        self.interval = plan.interval if plan.interval != "auto" else "step" if by_step else "epoch"
        self.total = self.total or getattr(self.scheduler, "total_steps", None)
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            self.interval = "epoch"
            mode: Any = self.scheduler.mode
            self.monitor = Monitor(plan.monitor or "loss", mode, "model.scheduler_monitor")
            if (better := infer_mode(plan.monitor or "loss")) not in (None, mode):
                raise UsageError(
                    f"To watch {self.monitor.name}, set model.scheduler.mode={better}."
                )

    def _prepare_optimizer(self) -> None:
        for group in self.optimizer.param_groups:
            fused_sgd = isinstance(self.optimizer, SGD) and group["fused"]
            for parameter in group["params"]:
                if self.needs_closure:  # LBFGS can't flatten channels-last weights
                    parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
                # Fused SGD fails when some buffers start late: after unfreezing or a skipped step.
                if fused_sgd and group["momentum"] and not group["dampening"]:
                    self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def advance(self, *score: float) -> None:
        self.count += 1
        if self.total is None or self.count < self.total:
            self.scheduler.step(*score)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else {},
            "count": self.count,
            "steps_per_epoch": self.length.steps_per_epoch,
            "initial_groups": self._initial,
            "initial_scheduler": self._initial_scheduler,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A setting that differs from the saved run's wins over the saved value."""
        try:
            self.optimizer.load_state_dict(state["optimizer"])
        except ValueError:
            raise UsageError(
                "The optimizer's parameter groups differ from the checkpoint's. Keep their "
                "settings, or start a new run with weights_path=..."
            ) from None
        self._restore_scalars(state["optimizer"])
        for parameter, values in self.optimizer.state.items():
            for name, value in values.items():
                # Fused kernels assume the parameter's memory layout.
                if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                    values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        self.count = self._in_present_steps(state["count"], state.get("steps_per_epoch"))
        changed = _differences(self._initial_scheduler, state["initial_scheduler"])
        groups = zip(
            self.optimizer.param_groups, self._initial, state["initial_groups"], strict=True
        )
        new_rate = False
        for group, now, then in groups:
            for name in _differences(_as_text(now), _as_text(then)):
                new_rate = new_rate or name == "lr"
                reduced = group["lr"] / then["lr"] if name == "lr" and self.monitor else None
                group[name] = now[name] * reduced if reduced else now[name]
        is_rescaled = self.count != state["count"]
        if self.scheduler and (changed or new_rate or is_rescaled) and not self.monitor:
            log.info("The schedule changed: the learning rate follows the new one from here.")
            self._replay()
        elif self.scheduler and not self.monitor and self._has_other_milestones(state):
            log.warning(
                "Since it was first continued, this run has applied each milestone's decay more "
                "than once. From here the rates are the schedule's; train anew to be exact."
            )
            self._replay()
        elif self.scheduler:
            kept = {
                name: value for name, value in state["scheduler"].items() if name not in changed
            }
            self.scheduler.load_state_dict({**self.scheduler.state_dict(), **kept})

    def _restore_scalars(self, saved: dict[str, Any]) -> None:
        """torch casts all state to the weights' dtype, also the float32 factors of NAdam."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        states = [(p, saved["state"].get(index, {})) for index, p in enumerate(parameters)]
        scalars = {
            name
            for parameter, values in states
            for name, value in values.items()
            if isinstance(value, Tensor) and value.ndim == 0 < parameter.ndim and name != "step"
        }
        for parameter, values in states:
            for name in scalars.intersection(values):
                self.optimizer.state[parameter][name] = values[name].to(parameter.device)

    def _in_present_steps(self, count: int, per_epoch_then: int | None) -> int:
        """Another batch size changes an epoch's updates, but not how far the run has come."""
        per_epoch, spans_run = self.length.steps_per_epoch, self.interval == "step" and self.total
        if not (spans_run and self.length.ends_by_epochs and per_epoch and per_epoch_then):
            return count
        return max(round((count + 1) * per_epoch / per_epoch_then) - 1, 0)  # it lags by one

    def _has_other_milestones(self, state: dict[str, Any]) -> bool:
        """The first release doubled MultiStepLR's counts each time that a run was continued."""
        saved, built = (
            [node for key, node in nodes(scheduler) if key.endswith("milestones")]
            for scheduler in (state["scheduler"], self.scheduler.state_dict())
        )
        return saved != built

    def _replay(self) -> None:
        for group, initial in zip(self.optimizer.param_groups, self._initial, strict=True):
            group.update(initial, params=group["params"])
        count, self.count = self.count, 0
        with warnings.catch_warnings(action="ignore"):  # about stepping before the optimizer
            for _ in range(count):
                self.advance()


def _as_text(values: dict[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items()}


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    return [name for name in now if now[name] != then.get(name, now[name])]
