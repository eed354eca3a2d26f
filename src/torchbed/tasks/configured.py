from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from torch import nn
from torch.optim import Adam, Optimizer

from torchbed.engine import Optimization, Role, Task
from torchbed.utils.calls import build
from torchbed.utils.roles import DECIDES_SCORES

Net = nn.Module | Callable[..., nn.Module]

FROM_THE_DATA = ("input_shape", "num_classes", "vocabulary_size")


class ConfiguredTask(Task):
    """A task that takes its optimizer, scheduler and metrics from the config."""

    def __init__(
        self,
        optimizer: Callable[..., Optimizer] = partial(Adam, fused=True),  # noqa: B008
        scheduler: Callable[..., Any] | None = None,
        scheduler_interval: Literal["auto", "step", "epoch"] = "auto",
        scheduler_monitor: Annotated[str | None, DECIDES_SCORES] = None,
        decay_norms_and_biases: bool = True,
        metrics: Annotated[Mapping[str, Any] | None, Role.SCORING] = None,
    ) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.scheduler_interval, self.scheduler_monitor = scheduler_interval, scheduler_monitor
        self.decay_norms_and_biases = decay_norms_and_biases
        self.metrics = dict(metrics or {})

    def setup(self) -> None:
        self.metrics = {
            name: self.make(f"metrics.{name}", metric)
            for name, metric in self.metrics.items()
            if metric is not None
        }

    def make(self, key: str, part: Net, **offered: Any) -> nn.Module:
        """A module as it is, or from its factory, which is offered what the data decides."""
        if isinstance(part, nn.Module):
            return part
        sizes = {name: self.spec.get(name) for name in FROM_THE_DATA}
        return build(f"model.{key}", part, **sizes, **offered)

    def configure_optimizers(self) -> Optimization | list[Optimization]:
        return self.optimize(self.parameters())

    def optimize(
        self, parameters: Iterable[nn.Parameter], objective: str | None = None
    ) -> Optimization:
        groups: list[Any] = list(parameters)
        decays = "weight_decay" in getattr(self.make_optimizer, "keywords", {})
        if decays and not self.decay_norms_and_biases:
            groups = [
                {"params": [p for p in groups if p.ndim > 1]},
                {"params": [p for p in groups if p.ndim <= 1], "weight_decay": 0.0},
            ]
        return Optimization(
            build("model.optimizer", self.make_optimizer, groups),
            self.make_scheduler,
            self.scheduler_interval,
            self.scheduler_monitor,
            objective,
        )
