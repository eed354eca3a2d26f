"""Calls the callbacks, and checks what they monitor."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from torchbed.engine.contracts import Callback, Context, Stateful
from torchbed.engine.schedule import Schedule
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.monitor import Monitor

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks(Stateful):
    """Its state is what each monitor watches, which must stay so when the run is continued."""

    def __init__(
        self, callbacks: Mapping[str, Callback], schedules: list[Schedule], context: Context
    ) -> None:
        self.callbacks, self.context = callbacks, context
        self._monitored_before: dict[str, str | None] = {}  # in the run that is continued
        for callback in callbacks.values():
            _refuse_unknown_hooks(callback)
        # Only the hooks that a callback overrides, so that the others cost nothing.
        self._listeners = {
            hook: [
                (name, getattr(callback, hook))
                for name, callback in callbacks.items()
                if getattr(type(callback), hook) is not getattr(Callback, hook)
            ]
            for hook in HOOKS
        }
        self._monitors: dict[str, Monitor] = {}  # by the key that errors and checkpoints use
        for name, callback in callbacks.items():
            if callback.monitor:
                self._monitors[f"callbacks.{name}.monitor"] = callback.monitor
        for index, schedule in enumerate(schedules):
            if schedule.monitor:
                self._monitors[f"scheduler/{index}"] = schedule.monitor

    def call(self, hook: str) -> None:
        for name, method in self._listeners[hook]:
            self.context.caller = name
            method(self.context)

    def has(self, hook: str) -> bool:
        return bool(self._listeners[hook])

    def evaluation_weights(self) -> dict[str, Tensor]:
        found = [callback.evaluation_weights() for callback in self.callbacks.values()]
        return {name: value for weights in found for name, value in weights.items()}

    def monitored_names(self) -> set[str | None]:
        return {monitor.name for monitor in self._monitors.values()}

    def resolve_monitors(self, available: Collection[str]) -> None:
        # A mode that one callback states holds for the others that watch the same metric.
        stated = {m.name: m.mode for m in self._monitors.values() if m.mode != "auto" and not m.key}
        for key, monitor in self._monitors.items():
            if monitor.mode == "auto" and monitor.name != "auto":
                monitor.mode = stated.get(monitor.name, "auto")
            monitor.resolve(available, key)
            if (before := self._monitored_before.get(key, monitor.name)) != monitor.name:
                raise UsageError(
                    f"{monitor.key or key} has watched {before or 'nothing'}, and would now watch "
                    f"{monitor.name or 'nothing'}. Keep the validation as it was."
                )

    def state_dict(self) -> dict[str, Any]:
        return {key: monitor.name for key, monitor in self._monitors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._monitored_before = state


def _refuse_unknown_hooks(callback: Callback) -> None:
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in HOOKS:
            raise UsageError(
                f"{kind.__name__}.{name} would never be called. {suggest(name, HOOKS)}"
            )
