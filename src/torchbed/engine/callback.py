"""What the trainer asks of callbacks and loggers, and what it shows them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.data import Data
from torchbed.engine.loggable import as_loggable
from torchbed.engine.progress import Progress
from torchbed.engine.task import Task
from torchbed.utils.errors import UsageError
from torchbed.utils.monitor import Monitor


def _outside_evaluation(split: Any) -> Iterator[Any]:
    raise UsageError("context.batches works in on_evaluate only.")


@dataclass(kw_only=True)
class Context:
    """What a callback sees. Callbacks run on every rank, with the same metrics."""

    task: Task
    data: Data
    callbacks: dict[str, "Callback"]  # all of them, by name
    config: dict[str, Any]
    folder: Path | None  # the run's folder
    parent: Path | None  # the checkpoint that the run was resumed from
    is_main: bool  # Only the main rank should print and write files.
    world_size: int
    # `total_norm([p.grad, ...])` is the joint L2 norm of those gradients. Every rank must call it.
    total_norm: Callable[..., Tensor]

    optimizers: list[Optimizer] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    has_fixed_schedule: bool = False  # whether a scheduler sets the rate by time, not by a score
    max_epochs: int | None
    total_steps: int | None = None
    steps_per_epoch: int | None = None

    progress: Progress = field(default_factory=Progress)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest value of each
    logging: bool = False  # whether this update is one of every `log_every_n_steps`
    # Whether the latest update asked no optimizer to step. An overflow in 16-mixed doesn't set it.
    skipped: bool = False
    objective: str | None = None  # in `on_gradients`: whose gradients these are
    stage: str | None = None  # in `on_evaluate`: "val" or "test"
    # In `on_evaluate`, this yields all batches of "train", "val", "test" or a Dataset.
    batches: Callable[[Any], Iterator[Any]] = _outside_evaluation
    best_path: Path | None = None  # A callback sets the checkpoint that the final test uses.

    # Whether the run resumes with another validation, so that earlier scores don't compare.
    # It is known in `on_fit_start`, where a callback forgets its best.
    has_new_validation: bool = False
    has_new_code: bool = False  # for the model or the data, since the checkpoint
    changes: list[str] = field(default_factory=list)  # what differs from the checkpoint's start

    row: dict[str, Any] = field(default_factory=dict)  # logged, and not yet sent to the loggers
    save_requested: bool = False
    caller: str = ""  # the name of the callback whose hook is running

    def log(self, name: str, value: Any) -> None:
        """Sends the loggers a scalar, a text, a matplotlib figure or an image.

        An image is channels x height x width in [0, 1].
        """
        self.row[name] = as_loggable(name, value)

    def request_save(self) -> None:
        self.save_requested = True

    def request_stop(self, wanted: bool = True) -> None:
        """Ends training once `min_epochs` are done. False withdraws this callback's request."""
        others = [name for name in self.progress.stop_requests if name != self.caller]
        self.progress.stop_requests = [*others, self.caller] if wanted else others


class Stateful:
    """A part of the checkpoint. State holds tensors, NumPy arrays and plain Python values."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before the fit starts."""


class Callback(Stateful):
    """Each method whose name starts with `on_` is a hook. `Fit` calls it through `Hooks`.

    The hooks stand here in the order of a fit, except that `on_save` follows any save.
    """

    monitor: Monitor | None = None

    def on_setup(self, context: Context) -> None:
        """The place to check the task: the state is loaded, and nothing is written yet."""

    def on_fit_start(self, context: Context) -> None:
        """Called at every start, also of a resumed run."""

    def on_epoch_start(self, context: Context) -> None:
        """Called before the epoch's data is read, so it may change that data."""

    def on_gradients(self, context: Context) -> None:
        """The update's gradients are complete and not yet clipped."""

    def on_step_end(self, context: Context) -> None:
        """Called after every update, also after a skipped one."""

    def on_evaluate(self, context: Context) -> None:
        """Inside a validation or a test: eval mode, the evaluation weights and no gradients.

        What it logs joins the stage's metrics, as val/NAME or test/NAME, and can be monitored.
        """

    def on_validation_end(self, context: Context) -> None:
        """`context.metrics` has the new `val/` scores."""

    def on_epoch_end(self, context: Context) -> None:
        """Called after the epoch's validation, and before the schedulers that step per epoch."""

    def on_save(self, context: Context) -> None:
        """`last.ckpt` has just been written."""

    def on_fit_end(self, context: Context) -> None:
        """The final weights are saved and validated. State changed here isn't kept."""

    def on_result(self, context: Context) -> None:
        """The best weights have been scored and tested, and the fit is about to return."""

    def evaluation_weights(self) -> dict[str, Tensor]:
        """Entries of the task's state dict that evaluation uses instead of the trained ones."""
        return {}


class Logger(Stateful):
    """Runs on the main rank only. An exception in mid-run becomes a warning."""

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        """On resuming, `source` is the earlier run's folder, which may be `folder` itself."""

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None: ...

    def log_image(self, name: str, image: Tensor, step: int) -> None: ...

    def log_text(self, name: str, text: str, step: int) -> None: ...

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        """`status` is "finished", "interrupted" or "failed"; only the first has metrics."""
