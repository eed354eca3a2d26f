"""What is checked before the first update."""

from dataclasses import replace

from torchbed.engine import rng
from torchbed.engine.journal import scalars_of
from torchbed.engine.loop import Loop
from torchbed.engine.metrics import Means, read_output
from torchbed.utils.errors import UsageError


def check_limits(loop: Loop) -> None:
    progress = loop.progress
    for name, done in (("max_epochs", progress.epoch + 1), ("max_steps", progress.step)):
        if (limit := getattr(loop.settings, name)) and limit < done:
            raise UsageError(
                f"trainer.{name}={limit}, but the checkpoint is at {done} already. "
                "Raise the limit, or continue from an earlier checkpoint."
            )


def check_before_training(loop: Loop, test: bool) -> None:
    """A few validation batches show a broken step, and which metrics there will be."""
    if test:
        loop.evaluator.feeds("test")
    watched = {monitor.name for _, monitor in loop.hooks.monitors}
    batches = loop.settings.num_sanity_val_steps or int(bool(watched))
    names = [*scalars_of(loop.validate(batches))] if batches else []
    if watched - {"auto", None, *names}:
        names += _training_names(loop)
    loop.hooks.resolve_monitors(names)


def _training_names(loop: Loop) -> list[str]:
    """From a trial step that leaves the task as it was."""
    task, runtime = loop.context.task, loop.runtime
    buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
    with rng.isolated(0, runtime.device):
        if (batch := loop.cursor.feed.first_batch()) is None:
            return ["train/loss"]
        means = Means()
        for objective in loop.updater.objectives:
            with runtime.autocast():
                output = task.training_step(runtime.move(batch), **objective.options)
            means.add([replace(read_output(output, 1, objective.name).read(), weight=1)])
        values = {**means.result(), **task.reduce_epoch("train", means.result(), means.outputs)}
    for buffer, before in buffers:
        buffer.copy_(before)
    return [f"train/{name}" for name in scalars_of(values)]
