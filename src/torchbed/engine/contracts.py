"""What the trainer asks of tasks, data, callbacks and loggers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import Count, Positive, check_value
from torchbed.utils.monitor import Monitor
from torchbed.utils.roles import PLACES_SAMPLES, Role

Spec = dict[str, Any]  # plain facts about the data (shape, classes); they travel in checkpoints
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


class BatchedDataset(Dataset[Any]):
    """A data set that loads and augments a whole batch at once."""

    def __len__(self) -> int:
        raise NotImplementedError

    def load_batch(self, indices: Tensor, seeds: Tensor) -> Any:
        """`seeds` holds 62 random bits per sample: the only randomness that this may use."""
        raise NotImplementedError

    def move_to(self, device: torch.device) -> bool:
        """Moves the samples to the device. False if they are read from disk instead."""
        return False


class Data:
    """The splits of a data set.

    A split is a `Dataset`, which the trainer shuffles, batches and divides among the processes,
    or any other iterable of ready batches. `val` and `test` may be dicts of named splits.
    """

    def __init__(
        self,
        train: Any = None,
        val: Annotated[Any, Role.SCORING] = None,
        test: Annotated[Any, Role.SCORING] = None,
        batch_size: Positive = 64,
        num_workers: Annotated[Count, Role.NEUTRAL] = 0,
        shuffle: Annotated[bool, PLACES_SAMPLES] = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        check_value("data.batch_size", batch_size, Positive)
        self.train, self.val, self.test = train, val, test
        self.batch_size = batch_size  # of all processes together
        self.num_workers = num_workers
        self.shuffle = shuffle
        self.collate_fn = collate_fn

    def prepare(self) -> None:
        """Downloads and writes files. One process per machine runs this at a time."""

    def setup(self, trained_on: Spec | None) -> Spec:
        """Builds the splits on every rank and describes them.

        `trained_on` is a checkpoint's spec, whose classes and preprocessing must be kept.
        """
        return trained_on or {}

    def train_split(self, epoch: int) -> Any:
        """Override this to rebuild the training data every epoch."""
        return self.train


@dataclass
class Progress:
    """How far the run has come. Checkpoints keep every field; add new ones last."""

    epoch: int = -1  # counted from 0
    epoch_done: bool = True
    step: int = 0  # optimizer updates so far
    step_in_epoch: int = 0
    validated_step: int = -1
    seconds: float = 0.0  # of training, up to the last save
    stop_requests: list[str] = field(default_factory=list)  # the callbacks that asked

    @property
    def full_epochs(self) -> int:
        return self.epoch + self.epoch_done


@dataclass
class Context:
    """What a callback sees. Callbacks run on every rank, with the same metrics."""

    task: Task
    optimizers: list[Optimizer]
    progress: Progress
    config: dict[str, Any]
    folder: Path | None
    parent: Path | None  # the checkpoint that this start continues
    is_main: bool  # only this rank prints and writes files
    world_size: int
    max_epochs: int | None
    total_steps: int | None = None
    steps_per_epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    logging: bool = False  # whether this update is one of every `log_every_n_steps`
    objective: str | None = None  # whose gradients `on_gradients` sees
    best_path: Path | None = None  # the checkpoint that the final evaluation uses
    # What the three methods below leave for the loop.
    row: dict[str, Any] = field(default_factory=dict)  # logged, and not yet sent to the loggers
    save_requested: bool = False
    caller: str = ""  # the name of the callback whose hook is running

    schedulers: list[Any] = field(default_factory=list)  # of those optimizers that have one

    def log(self, name: str, value: float | Tensor) -> None:
        """Sends the loggers a scalar, or an image as channels x height x width in [0, 1]."""
        self.row[name] = value

    def request_save(self) -> None:
        self.save_requested = True

    def request_stop(self, wanted: bool = True) -> None:
        """Ends training once `min_epochs` are done. False withdraws this callback's request."""
        others = [name for name in self.progress.stop_requests if name != self.caller]
        self.progress.stop_requests = [*others, self.caller] if wanted else others


class Stateful:
    """A part of the checkpoint. State holds tensors and plain Python values only."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before the fit starts."""


class Callback(Stateful):
    monitor: Monitor | None = None

    def on_setup(self, context: Context) -> None:
        """The place to check the task: the state is loaded, and nothing is written yet."""

    def on_fit_start(self, context: Context) -> None:
        """At every start, also of a continued run."""

    def on_epoch_start(self, context: Context) -> None: ...

    def on_gradients(self, context: Context) -> None:
        """The update's gradients are complete and not yet clipped."""

    def on_step_end(self, context: Context) -> None: ...

    def on_validation_end(self, context: Context) -> None: ...

    def on_epoch_end(self, context: Context) -> None: ...

    def on_save(self, context: Context) -> None:
        """`last.ckpt` has just been written."""

    def on_fit_end(self, context: Context) -> None:
        """The final weights are saved and validated. State changed here isn't kept."""

    def evaluation_weights(self) -> dict[str, Tensor]:
        """Entries of the task's state dict that evaluation uses instead of the trained ones."""
        return {}


class Logger(Stateful):
    """Runs on the main rank only. An exception in mid-run becomes a warning."""

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        """`source` is the folder of the run that is continued: `folder`, unless it branches."""

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None: ...

    def log_image(self, name: str, image: Tensor, step: int) -> None: ...

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        """`status` is "finished", "interrupted" or "failed"; only the first has metrics."""
