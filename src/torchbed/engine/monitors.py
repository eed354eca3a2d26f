"""Settles what each callback and scheduler watches, and which way is better."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torchbed.engine.contracts import Callback, Stateful
from torchbed.engine.optim.schedule import Schedule
from torchbed.utils.errors import UsageError, warn_once
from torchbed.utils.monitor import Monitor, direction_of

log = logging.getLogger(__name__)


class Monitors(Stateful):
    """Its state is what each monitor watches, which must stay so when the run is continued."""

    def __init__(self, callbacks: Mapping[str, Callback], schedules: list[Schedule]) -> None:
        self._monitors: dict[str, Monitor] = {}  # by the key that errors and checkpoints use
        for name, callback in callbacks.items():
            if callback.monitor:
                self._monitors[f"callbacks.{name}.monitor"] = callback.monitor
        for index, schedule in enumerate(schedules):
            if schedule.monitor:
                self._monitors[f"scheduler/{index}"] = schedule.monitor
        self._kinds = {f"callbacks.{name}.monitor": type(x) for name, x in callbacks.items()}
        self._before: dict[str, str | None] = {}  # the state of the run that is continued

    def names(self) -> set[str | None]:
        return {monitor.name for monitor in self._monitors.values()}

    def resolve(self, available: Collection[str], higher_is_better: Mapping[str, bool]) -> None:
        stated = {
            key: m.mode for key, m in self._monitors.items() if m.mode != "auto" and not m.key
        }
        lines = []
        for key, monitor in self._monitors.items():
            if monitor.mode == "auto" and monitor.name != "auto":
                monitor.mode = self._borrowed_mode(key, stated, higher_is_better)
            if monitor.mode == "auto" and self._before.get(key):
                self._keep_direction(key, monitor, higher_is_better)
            was_open = monitor.mode == "auto"
            monitor.resolve(available, key, higher_is_better)
            if (before := self._before.get(key, monitor.name)) != monitor.name:
                raise UsageError(
                    f"{monitor.key or key} has watched {before or 'nothing'}, and would now watch "
                    f"{monitor.name or 'nothing'}. Keep the validation as it was."
                )
            if not monitor.name or monitor.mode == "auto":
                continue
            better, source = direction_of(monitor.name, higher_is_better)
            if key.startswith("scheduler/") and better not in (None, monitor.mode):
                self._refuse_plateau(key, monitor.name, better)
            way = "higher" if monitor.mode == "max" else "lower"
            why = f"by {source}" if was_open else "as set"
            lines.append(f"Watching {monitor.name}: {way} is better, {why}.")
        for line in dict.fromkeys(lines):
            log.info("%s", line)

    def _borrowed_mode(
        self, key: str, stated: dict[str, str], higher_is_better: Mapping[str, bool]
    ) -> str:
        """A mode that one callback states holds for the others that watch the same metric.

        Not for a second of its class if the direction is known: one may keep the worst on purpose.
        """
        name = self._monitors[key].name
        is_known = direction_of(str(name), higher_is_better)[0]
        for other, mode in stated.items():
            is_twin = self._kinds.get(other) is self._kinds.get(key)
            if self._monitors[other].name == name and not (is_twin and is_known):
                return mode
        return "auto"

    def _keep_direction(
        self, key: str, monitor: Monitor, higher_is_better: Mapping[str, bool]
    ) -> None:
        """The saved scores were ranked that way."""
        name = str(self._before[key])
        then = self._before.get(f"{key}/mode")
        now, _ = direction_of(name, higher_is_better)
        if monitor.name == name and then in ("min", "max") and then != now:
            monitor.mode = str(then)
            warn_once(
                f"This run has ranked {name} with mode={then}, and goes on so. If that is wrong, "
                "start anew with the mode set."
            )

    def _refuse_plateau(self, key: str, name: str, better: str | None) -> None:
        message = f"To watch {name}, set model.scheduler.mode={better}."
        if key not in self._before:
            raise UsageError(message)
        log.warning("%s That takes a new run.", message)

    def state_dict(self) -> dict[str, Any]:
        names = {key: monitor.name for key, monitor in self._monitors.items()}
        return names | {f"{key}/mode": monitor.mode for key, monitor in self._monitors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._before = state
