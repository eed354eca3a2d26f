"""Tries the task's steps before the first update, to find faults and the metrics' names."""

import copy
import logging
from dataclasses import dataclass

from torchbed.engine import rng
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.feeds import Cursor, MicroBatch
from torchbed.engine.hooks import Hooks
from torchbed.engine.loggable import loggables_of, scalars_of
from torchbed.engine.metrics import Means
from torchbed.engine.modules import unchanged
from torchbed.engine.monitors import Monitors
from torchbed.engine.optim.optimizers import parameters_of
from torchbed.engine.optim.schedule import Schedule
from torchbed.engine.precision import warn_of_16_bit_weights
from torchbed.engine.step_output import read_output
from torchbed.engine.trial import Trial
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)


@dataclass
class Preflight:
    trial: Trial
    cursor: Cursor
    schedules: list[Schedule]
    evaluator: Evaluator
    hooks: Hooks
    monitors: Monitors

    def run(self, test: bool) -> None:
        if test:
            self.evaluator.feeds("test")  # an empty test split shows now, not after the training
        self.monitors.resolve(self._metric_names(), self.evaluator.higher_is_better)
        self._say_what_was_decided()

    def _metric_names(self) -> list[str]:
        """Those of a short validation, and others as far as a monitor looks for them."""
        wanted = self.monitors.names()
        names: list[str] = []
        batches = self.cursor.runtime.settings.num_sanity_val_steps
        if batches or wanted:
            weights = self.hooks.evaluation_weights()
            names += scalars_of(self.evaluator.run("val", weights, max_batches=max(batches, 1)))
        if self.trial.objectives == [None]:
            names.append("train/loss")
        missing = {str(name) for name in wanted - {"auto", None, *names}}
        if any(name.endswith("/loss") for name in names):
            missing.discard("loss")  # which stands for any of them
        if any(name.startswith("val/") for name in missing):
            names += self._callback_names()
        if missing - set(names):
            names += self._training_names(missing)
        return list(dict.fromkeys(names))

    def _callback_names(self) -> list[str]:
        """Runs `on_evaluate` once, and leaves the callbacks as they were."""
        callbacks = [self.hooks.callbacks[name] for name in self.hooks.listeners("on_evaluate")]
        if not (callbacks and self.evaluator.feeds("val")):
            return []
        states = [copy.deepcopy(callback.state_dict()) for callback in callbacks]
        with self.evaluator.evaluating(self.hooks.evaluation_weights()):
            logged = self.evaluator.call_callbacks("val")
        for callback, state in zip(callbacks, states, strict=True):
            callback.load_state_dict(state)
        return list(scalars_of(logged))

    def _training_names(self, wanted: set[str]) -> list[str]:
        """Runs one forward pass for each objective, and leaves the task as it was."""
        task, runtime = self.trial.task, self.cursor.runtime
        with rng.isolated(0, runtime.device), unchanged(task):
            outputs = self.trial.steps(self.cursor.first_batch())
            own = [read_output(x, MicroBatch(None, 1, 0), n).on_host() for n, x in outputs.items()]
            results = runtime.from_main(own)
            if not results or any(result.is_skipped for result in results):
                return [name for name in wanted if name.startswith("train/")]  # on trust
            means = Means().add(results)
            values = {**means.result(), **task.reduce_epoch("train", means.result(), means.outputs)}
        return list(scalars_of(loggables_of(values, "train/")))

    def _say_what_was_decided(self) -> None:
        for schedule in self.schedules:
            if schedule.scheduler:
                log.info("%s", schedule.describe())
            if schedule.every > (schedule.length.steps or schedule.every):
                log.warning(
                    "The run ends before %s has had a turn. Lower its `every`.", schedule.objective
                )
        task = self.trial.task
        if kept := [name for name in task.eval_parts if not task.get_submodule(name).training]:
            log.info("Kept in eval mode, with nothing to train: %s.", list_some(kept))
        warn_of_16_bit_weights(parameters_of([each.optimizer for each in self.schedules]))
