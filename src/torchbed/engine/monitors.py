"""Settles which metric each callback and scheduler watches, and which way is better."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torchbed.engine.callback import Callback, Stateful
from torchbed.engine.schedule import Schedule
from torchbed.utils.errors import UsageError, say_once, warn_once
from torchbed.utils.monitor import Monitor, direction_of

log = logging.getLogger(__name__)


class Monitors(Stateful):
    """Its state is what each monitor watches, which must stay so when the run resumes."""

    def __init__(self, callbacks: Mapping[str, Callback], schedules: list[Schedule]) -> None:
        owners: dict[str, Any] = {f"callbacks.{n}.monitor": x for n, x in callbacks.items()}
        owners |= {f"scheduler/{index}": each for index, each in enumerate(schedules)}
        # Errors and checkpoints use these keys.
        self._monitors: dict[str, Monitor] = {k: x.monitor for k, x in owners.items() if x.monitor}
        self._kinds = {key: type(owner) for key, owner in owners.items()}
        self._unresolved, self._unchecked = dict(self._monitors), dict(self._monitors)
        self._saved: dict[str, Any] = {}

    def resolve(
        self,
        validation: Collection[str] | None,
        higher_is_better: Mapping[str, bool] | None,
        is_complete: bool,
    ) -> None:
        """Gives monitors their names and modes. None stands for what no validation has shown yet.

        `validation` has the names of the `val/` metrics, and `is_complete` says that it has all.
        """
        due = {
            k: x
            for k, x in self._unresolved.items()
            if validation is not None or not x.on_validation
        }
        stated = {k: x.mode for k, x in due.items() if x.mode != "auto" and not x.key}
        for key, monitor in due.items():
            if monitor.mode == "auto" and monitor.name != "auto":
                monitor.mode = self._mode_of_others(key, stated, higher_is_better or {})
            monitor.choose_name(validation or (), key)
        for key, monitor in due.items():
            if (before := self._saved.get(key, monitor.name)) not in (monitor.name, "auto", "loss"):
                raise UsageError(
                    f"{monitor.key or key} has watched {before or 'nothing'}, and would now watch "
                    f"{monitor.name or 'nothing'}. Keep the validation as it was."
                )
        names = [*(validation or ()), "train/loss"]
        for key, monitor in due.items():
            if not str(monitor.name).startswith(("train/", "val/")):
                monitor.refuse_missing(names, key)
        if is_complete:
            self.refuse_missing("val/", names)
        for key, monitor in due.items():
            del self._unresolved[key]
            if monitor.name:
                self._resolve_mode(key, monitor, higher_is_better)

    def watch_validation(self) -> bool:
        """Whether any of the monitors names a `val/` metric."""
        return any(str(each.name).startswith("val/") for each in self._monitors.values())

    def refuse_missing(self, prefix: str, names: Collection[str]) -> None:
        """Checks once that the stage with this prefix gives the metrics that are watched."""
        for key, monitor in list(self._unchecked.items()):
            if str(monitor.name).startswith(prefix):
                self._unchecked.pop(key).refuse_missing(names, key)

    def _mode_of_others(
        self, key: str, stated: dict[str, str], higher_is_better: Mapping[str, bool]
    ) -> str:
        """A mode that one callback states holds for the others that watch the same metric.

        A second callback of the same class goes by the metric, since one may keep the worst.
        """
        name = self._monitors[key].name
        is_known = direction_of(str(name), higher_is_better)[0]
        for other, mode in stated.items():
            is_twin = self._kinds[other] is self._kinds[key]
            if self._monitors[other].name == name and not (is_twin and is_known):
                return mode
        return "auto"

    def _resolve_mode(
        self, key: str, monitor: Monitor, higher_is_better: Mapping[str, bool] | None
    ) -> None:
        name, saved = str(monitor.name), self._saved.get(f"{key}/mode", "auto")
        better, source = direction_of(name, higher_is_better or {})
        reason = "as set"
        if monitor.mode == "auto" and saved not in ("auto", better):  # It has ranked that way.
            monitor.mode = saved
            if higher_is_better is not None:
                warn_once(
                    f"This run has ranked {name} with mode={saved}, and goes on so. If that is "
                    "wrong, start anew with the mode set."
                )
        elif monitor.mode == "auto":
            monitor.take_mode(better, key)
            reason = f"by {source}"
        if key.startswith("scheduler/") and better not in (None, monitor.mode):
            message = (
                f"The scheduler watches {name} with mode={monitor.mode}. Give it another monitor, "
                f"or set model.scheduler.mode={better}."
            )
            if key not in self._saved:
                raise UsageError(message)
            log.warning("%s That takes a new run.", message)
        if monitor.mode != "auto":
            way = "higher" if monitor.mode == "max" else "lower"
            say_once(f"Watching {name}: {way} is better, {reason}.")

    def state_dict(self) -> dict[str, Any]:
        names = {key: monitor.name for key, monitor in self._monitors.items()}
        return names | {f"{key}/mode": monitor.mode for key, monitor in self._monitors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
