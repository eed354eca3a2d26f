"""timm's schedulers, which are told the epoch or the update at each step."""

from typing import Any

from torchbed.engine.schedule import Scheduler


def wrap_scheduler(scheduler: Scheduler) -> Scheduler:
    inner = scheduler.inner
    if isinstance(inner, tuple):  # timm's factory also returns the number of epochs.
        inner = inner[0]
    return TimmScheduler(inner) if hasattr(inner, "step_update") else scheduler


class TimmScheduler(Scheduler):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        # timm's plateau holds one of torch's, and leaves most of it out of its own state.
        self.plateau = getattr(inner, "lr_scheduler", None)

    def interval(self) -> str:
        return "epoch" if self.inner.t_in_epochs else "step"

    def mode(self) -> str | None:
        return self.plateau and self.plateau.mode

    def step(self, count: int, *score: float) -> None:
        (self.inner.step if self.inner.t_in_epochs else self.inner.step_update)(count, *score)

    def state_dict(self) -> dict[str, Any]:
        state = self.inner.state_dict()
        return state | {"lr_scheduler": self.plateau.state_dict()} if self.plateau else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.plateau:
            self.plateau.load_state_dict(state.pop("lr_scheduler"))
        self.inner.load_state_dict(state)
