"""Tries the task's steps before the first update, to find faults and the metrics' names."""

from dataclasses import dataclass, replace

from torchbed.engine import rng
from torchbed.engine.contracts import Task
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.feeds import Cursor, MicroBatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.metrics import Means, scalars_of
from torchbed.engine.runtime import Runtime
from torchbed.engine.step_output import read_output


@dataclass
class Preflight:
    task: Task
    objectives: list[str | None]
    runtime: Runtime
    cursor: Cursor
    evaluator: Evaluator
    hooks: Hooks

    def run(self, test: bool) -> None:
        if test:
            self.evaluator.feeds("test")  # an empty test split shows now, not after the training
        monitored = self.hooks.monitored_names()
        names: list[str] = []
        batches = self.runtime.settings.num_sanity_val_steps
        if batches or monitored:
            weights = self.hooks.evaluation_weights()
            names += scalars_of(self.evaluator.run("val", weights, max(batches, 1)))
        if monitored - {"auto", None, *names}:
            names += self._training_names()
        self.hooks.resolve_monitors(names)

    def _training_names(self) -> list[str]:
        """Runs one forward pass for each objective, and leaves the task as it was."""
        task, runtime = self.task, self.runtime
        buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
        with rng.isolated(0, runtime.device):
            if (batch := self.cursor.feed.first_batch()) is None:
                return ["train/loss"]
            means = Means()
            for objective in self.objectives:
                kwargs = {} if objective is None else {"objective": objective}
                with runtime.autocast():
                    output = task.training_step(runtime.move(batch), **kwargs)
                result = read_output(output, MicroBatch(batch, 1, 0), objective).on_host()
                means.add([replace(result, weight=1)])
            values = {**means.result(), **task.reduce_epoch("train", means.result(), means.outputs)}
        for buffer, before in buffers:
            buffer.copy_(before)
        return [f"train/{name}" for name in scalars_of(values)]
