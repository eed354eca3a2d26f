"""What the trainer asks of a task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbed.engine.contracts.data import Spec
from torchbed.utils.errors import UsageError, suggest

StepOutput = Tensor | Mapping[str, Any]


@dataclass
class Optimization:
    """An optimizer with its schedule. Those with one `objective` share a loss."""

    optimizer: Optimizer
    # Called with the optimizer, and with `total_steps` if it has such a parameter.
    scheduler: Callable[..., Any] | None = None
    interval: Literal["auto", "step", "epoch"] = "auto"
    monitor: str | None = None  # for ReduceLROnPlateau; by default the loss
    objective: str | None = None  # passed to `training_step`; objectives take turns


class Task(nn.Module):
    """A model with its losses. `forward` stays inference.

    A step returns its mean loss, or a dict with `loss` and any of:

    - further scalars, which are averaged over the epoch;
    - `weight`: how much the batch counts, where that is not its size (tokens, say);
    - `preds` and `target`, for the objects in `metrics`;
    - `outputs`, which are collected for `reduce_epoch`;
    - `hidden`, which the next time chunk receives.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spec: Spec = {}
        self.metrics: dict[str, Any] = {}  # torchmetrics objects, for validation and test
        self.frozen_modules: set[str] = set()
        self.is_set_up = False

    def setup(self) -> None:
        """Builds what depends on `self.spec`. Called once, before anything else."""

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> StepOutput:
        raise NotImplementedError(f"{type(self).__name__} needs a training_step")

    def validation_step(self, batch: Any) -> StepOutput:
        return self.training_step(batch)

    def test_step(self, batch: Any) -> StepOutput:
        return self.validation_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """A tensor, or a dict of columns, with one entry per sample."""
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def configure_optimizers(self) -> Optimizer | Optimization | Sequence[Optimizer | Optimization]:
        return torch.optim.Adam(self.parameters(), fused=True)

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> Mapping[str, Any]:
        """Further scalars or images, from the stage's means and all ranks' `outputs`."""
        return {}

    def example_input(self) -> Tensor | None:
        """A batch of two for `forward`, for the model summary and for export."""
        if "input_shape" not in self.spec:
            return None
        like = next(self.parameters(), torch.empty(0))
        dtype = torch.long if self.spec.get("integer_input") else like.dtype
        return like.new_zeros(2, *self.spec["input_shape"], dtype=dtype)

    def freeze(self, *patterns: str) -> None:
        """Stops training the parts that match (all, by default), BatchNorm statistics too."""
        self._set_frozen(patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        self._set_frozen(patterns, False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_modules:
            self.get_submodule(name).training = False
        return self

    def _set_frozen(self, patterns: Sequence[str], frozen: bool) -> None:
        parameters = dict(self.named_parameters())
        norms = [name for name, part in self.named_modules() if hasattr(part, "running_mean")]
        for pattern in patterns or ["*"]:
            names = {
                name
                for name in [*parameters, *norms]
                if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
            }
            if not names:
                parts = [name for name, _ in self.named_modules() if name]
                raise UsageError(f"No part matches {pattern}. {suggest(pattern, parts)}")
            for name in names.intersection(parameters):
                parameters[name].requires_grad_(not frozen)
            matched = names.intersection(norms)
            if frozen:
                self.frozen_modules = self.frozen_modules | matched
            else:
                self.frozen_modules = self.frozen_modules - matched
        self.train(self.training)
