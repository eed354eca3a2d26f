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
    def __init__(
        self, callbacks: Mapping[str, Callback], schedules: list[Schedule], context: Context
    ) -> None:
        self.callbacks, self.context = callbacks, context
        self._watched: dict[str, str | None] = {}  # by the run that is continued
        # A hook that nobody implements costs nothing.
        self.listeners = {
            hook: [
                (name, getattr(callback, hook))
                for name, callback in callbacks.items()
                if getattr(type(callback), hook) is not getattr(Callback, hook)
            ]
            for hook in HOOKS
        }
        for callback in callbacks.values():
            for name in dir(type(callback)):
                if name.startswith("on_") and name not in HOOKS:
                    owner = type(callback).__name__
                    raise UsageError(
                        f"{owner}.{name} would never be called. {suggest(name, HOOKS)}"
                    )
        self.monitors: list[tuple[str, Monitor]] = [
            *(
                (f"callbacks.{name}.monitor", c.monitor)
                for name, c in callbacks.items()
                if c.monitor
            ),
            *((f"scheduler/{i}", s.monitor) for i, s in enumerate(schedules) if s.monitor),
        ]

    def call(self, hook: str) -> None:
        for name, method in self.listeners[hook]:
            self.context.caller = name
            method(self.context)

    def on_gradients(self, objective: str | None) -> None:
        self.context.objective = objective
        self.call("on_gradients")

    def evaluation_weights(self) -> dict[str, Tensor]:
        found = [callback.evaluation_weights() for callback in self.callbacks.values()]
        return {name: value for weights in found for name, value in weights.items()}

    def resolve_monitors(self, available: Collection[str]) -> None:
        stated = {m.name: m.mode for _, m in self.monitors if m.mode != "auto" and not m.key}
        for key, monitor in self.monitors:
            if monitor.mode == "auto" and monitor.name != "auto":
                monitor.mode = stated.get(monitor.name, "auto")  # one `mode` per metric will do
            monitor.resolve(available, key)
            if (before := self._watched.get(key, monitor.name)) != monitor.name:
                raise UsageError(
                    f"{monitor.key or key} has watched {before or 'nothing'}, and would now watch "
                    f"{monitor.name or 'nothing'}. Keep the validation as it was."
                )

    def state_dict(self) -> dict[str, Any]:
        return {key: monitor.name for key, monitor in self.monitors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._watched = state
