"""Tells code that was written for Lightning what to write instead."""

import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from torchbed.engine.data import Data
from torchbed.engine.task import Task
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)

# The first match counts.
_INSTEAD = {
    r"on_(train|validation|test)_epoch_end|(training|validation|test)_epoch_end": (
        "reduce_epoch(stage, means, outputs), or a callback's on_epoch_end"
    ),
    r"on_(train_)?epoch_start": (
        "self.progress.epoch in the step, Data.start_epoch, or a callback's on_epoch_start"
    ),
    r"on_(train_)?batch_end|on_before_zero_grad|optimizer_(step|zero_grad)": (
        "on_update_end(), or a callback's on_step_end"
    ),
    r"on_(train_)?batch_start|on_(before|after)_batch_transfer|transfer_batch_to_device": (
        "it at the start of the step, where self.progress says how far the run is"
    ),
    r"on_(before|after)_backward|on_before_optimizer_step|backward": "a callback's on_gradients",
    r"configure_gradient_clipping": "trainer.gradient_clip_val, or a callback's on_gradients",
    r"on_(fit|train)_start|configure_(sharded_)?model": "setup(), or a callback's on_fit_start",
    r"on_(fit|train)_end|teardown": "a callback's on_fit_end",
    r"on_(validation|test|predict)_\w+": "reduce_epoch, or a callback's on_evaluate",
    r"on_(save|load)_checkpoint": "a buffer, or get_extra_state and set_extra_state",
    r"(training|validation|test)_step_end": "it in the step, with self.all_gather if need be",
    r"lr_scheduler_step": "Optimization(optimizer, scheduler, interval=...)",
    r"configure_callbacks": "them into the config's callbacks, or Trainer.fit(callbacks=...)",
    r"(train|val|test|predict)_dataloader": "Data's train, val and test",
    r"prepare_data": "Data.prepare",
}
_MEMBERS = {
    "log": 'Return the value or its metric from the step: {"loss": loss, "acc": acc}.',
    "log_dict": "Return the values from the step, beside the loss.",
    "save_hyperparameters": "Drop it: the checkpoint holds the config.",
    "hparams": "Keep the constructor's arguments as attributes.",
    "device": "Use the device of the batch or of a parameter.",
    "global_step": "Use self.progress.step.",
    "current_epoch": "Use self.progress.epoch.",
    "trainer": "Use self.progress, or a callback.",
}
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def refuse_lightning_habits(task: Task, data: Data) -> None:
    """An unused hook is only a warning, since the user's own code may call it."""
    for kind in (type(task), type(data)):
        for name in sorted(set(dir(kind)) - set(dir(Task))):
            advice = next((x for pattern, x in _INSTEAD.items() if re.fullmatch(pattern, name)), "")
            if advice and inspect.isfunction(getattr(kind, name)):
                log.warning("The trainer never calls %s.%s. Write %s.", kind.__name__, name, advice)
    owner = type(task).__name__
    for name in _STEPS:
        if _requires(getattr(task, name), "batch_idx"):
            raise UsageError(f"{owner}.{name} gets no batch_idx. Drop it; see self.progress.step.")
    if _requires(task.setup, "stage"):
        raise UsageError(f"{owner}.setup is called once, and gets no stage. Drop it.")
    if getattr(task, "automatic_optimization", True) is False:
        raise UsageError(
            f"{owner} sets automatic_optimization, but the trainer always steps. Return "
            'Optimization(..., objective="NAME") for each loss, and drop it.'
        )


@contextmanager
def explaining_lightning_errors() -> Iterator[None]:
    """Turns the use of a LightningModule's member into a short error."""
    try:
        yield
    except AttributeError as error:
        if isinstance(error.obj, Task) and error.name in _MEMBERS:
            raise UsageError(f"A task has no self.{error.name}. {_MEMBERS[error.name]}") from error
        raise


def _requires(method: object, name: str) -> bool:
    parameter = inspect.signature(method).parameters.get(name)  # type: ignore[arg-type]
    return parameter is not None and parameter.default is parameter.empty
