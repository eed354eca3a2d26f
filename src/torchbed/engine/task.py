"""What the trainer asks of a task."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbed.engine.data import Spec
from torchbed.engine.modules import count_trainable, matching, outermost_in_eval
from torchbed.engine.progress import TaskProgress
from torchbed.utils.errors import say_once


class Mean(NamedTuple):
    """A mean with a denominator of its own: `Mean(loss, tokens)`."""

    value: Tensor | float
    weight: Tensor | float


class Sum(NamedTuple):
    """A value that is added up over batches and ranks, instead of averaged."""

    value: Tensor | float


StepOutput = Tensor | Mean | Sum | Mapping[str, Any] | None


@dataclass
class Optimization:
    """An optimizer with its schedule. Those with one `objective` share a loss."""

    optimizer: Optimizer
    # A scheduler, or a factory that takes the optimizer, and `total_steps` if it wants that.
    scheduler: Any = None
    interval: Literal["auto", "step", "epoch"] = "auto"  # after what the scheduler steps
    monitor: str | None = None  # for ReduceLROnPlateau; by default the loss
    objective: str | None = None  # passed to `training_step`; objectives take turns
    every: int = 1  # with 5, the objective has its turn at updates 5, 10, 15, ...
    lr_scales: Sequence[float] | None = None  # for each group, a factor on the scheduler's rate


class Task(nn.Module):
    """A model with its losses. The steps compute those, and `forward` is for inference.

    A step returns its mean loss, or a dict with `loss` and any of:

    - further scalars, which are averaged over the epoch;
    - `weight`: how much the batch counts, where that is not its size (tokens, say);
    - `preds` and `target`, for the objects in `metrics`;
    - a torchmetrics object that the task keeps: `self.acc`, or `self.acc(preds, target)`;
    - `outputs`, which are collected for `reduce_epoch`.

    `Mean(value, weight)` gives one value its own denominator, and `Sum(value)` makes it a total.
    A step that returns None skips its batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.spec: Spec = {}
        self.split_record: dict[str, Any] = {}  # that of the data which it was trained on
        self.metrics: dict[str, Any] = {}  # torchmetrics objects, for validation and test
        self.frozen_norm_layers: set[str] = set()  # `freeze` keeps these in eval mode.
        # The submodules that stay in eval mode, each with its number of trainable tensors.
        # If that number grows, the submodule has been unfrozen.
        self.eval_parts: dict[str, int] = {}
        self.is_set_up = False
        self.trainer_gather: Callable[[Tensor], Tensor] | None = None  # serves `all_gather`
        # Read `self.progress`. It is only an alias, so that a subclass may reuse that name.
        self.trainer_progress = TaskProgress()
        if not hasattr(type(self), "progress") and "progress" not in vars(self):
            self.progress: Any = self.trainer_progress

    def data_needs(self) -> Mapping[str, Any]:
        """What the data can't know by itself, such as the `mean` that pretrained weights expect."""
        return {}

    def setup(self) -> None:
        """Builds what depends on `self.spec`. Called once, before anything else."""

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> StepOutput:
        """Most tasks take only the batch. One with several objectives also gets `objective`."""
        raise NotImplementedError(f"{type(self).__name__} needs a training_step")

    def on_update_end(self) -> None:
        """Called without gradients after each update that wasn't skipped, as for a teacher's EMA.

        `self.progress.step` counts that update already.
        """

    def validation_step(self, batch: Any) -> StepOutput:
        return self.training_step(batch)

    def test_step(self, batch: Any) -> StepOutput:
        return self.validation_step(batch)

    def predict_step(self, batch: Any) -> Any:
        """A tensor, or a dict of columns, with one entry per sample."""
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def batch_size(self, batch: Any) -> int | None:
        """The number of samples in a batch. None leaves the counting to the trainer."""
        return None

    def configure_optimizers(self) -> Optimizer | Optimization | Sequence[Optimizer | Optimization]:
        return torch.optim.Adam(self.parameters(), fused=True)

    def check_optimizers(self, optimizations: Sequence[Optimization]) -> None:
        """May refuse what `configure_optimizers` has returned."""

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> Mapping[str, Any]:
        """Scalars, images, texts or figures, from the stage's means and all ranks' `outputs`."""
        return {}

    def example_input(self) -> Tensor | None:
        """A batch of two for `forward`, for the model summary and for export."""
        if "input_shape" not in self.spec:
            return None
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        dtype = torch.long if self.spec.get("integer_input") else like.dtype
        return torch.zeros(2, *self.spec["input_shape"], dtype=dtype, device=like.device)

    def export_to(self, folder: Path) -> list[str] | None:
        """In place of `torch.export`: writes a format of its own, and returns the files' names."""
        return None

    def all_gather(self, tensor: Tensor) -> Tensor:
        """All ranks' rows in the batch's order. Gradients flow back to the rank of each row."""
        return tensor if self.trainer_gather is None else self.trainer_gather(tensor)

    def freeze(self, *patterns: str) -> None:
        """Stops training the submodules that match (all, by default), their statistics too."""
        self._set_frozen(patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        self._set_frozen(patterns, False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name, trainable in list(self.eval_parts.items()):
            if count_trainable(part := self.get_submodule(name)) > trainable:
                del self.eval_parts[name]  # It has been unfrozen.
            else:
                part.eval()
        for name in self.frozen_norm_layers:
            self.get_submodule(name).training = False
        return self

    def keep_eval_parts(self, optimized: Collection[Tensor] | None = None) -> None:
        """Notes the submodules that are in eval mode and have nothing to train, such as a teacher.

        From now on, `train()` leaves them in eval mode. `optimized` has the optimizers' tensors.
        """
        in_eval = {name for name, part in self.named_modules() if not part.training}
        self.eval_parts = {name: n for name, n in self.eval_parts.items() if name in in_eval}
        for name, part in outermost_in_eval(self):
            trainable = [p for p in part.parameters() if p.requires_grad]
            trains = any(optimized is None or parameter in optimized for parameter in trainable)
            if name and not trains and name not in self.frozen_norm_layers:
                self.eval_parts[name] = len(trainable)
            elif name and trains and optimized is not None:
                say_once(f"{name} was in eval mode, but is trained, so it goes to training mode.")

    def _set_frozen(self, patterns: Sequence[str], frozen: bool) -> None:
        parameters = dict(self.named_parameters(remove_duplicate=False))
        parts = self.named_modules(remove_duplicate=False)
        norms = [name for name, part in parts if hasattr(part, "running_mean")]
        for pattern in patterns or ["*"]:
            names = matching(self, pattern, [*parameters, *norms])
            for name in names.intersection(parameters):
                if parameters[name].is_floating_point() or parameters[name].is_complex():
                    parameters[name].requires_grad_(not frozen)
            matched = names.intersection(norms)
            if frozen:
                self.frozen_norm_layers = self.frozen_norm_layers | matched
            else:
                self.frozen_norm_layers = self.frozen_norm_layers - matched
        for name in self.frozen_norm_layers:
            self.get_submodule(name).training = False
