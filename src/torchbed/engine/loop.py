"""One fit from top to bottom: resume, epochs, validation, final scores."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from torchbed.engine import timing
from torchbed.engine.checkpoints import Checkpoint
from torchbed.engine.checkpoints.checkpointer import Checkpointer
from torchbed.engine.contracts import Context
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.feeds import Cursor
from torchbed.engine.hangs import naming_hung_ranks
from torchbed.engine.hooks import Hooks
from torchbed.engine.loggable import scalars_of
from torchbed.engine.metric_buffer import MetricBuffer
from torchbed.engine.metrics import of_stage
from torchbed.engine.modules import warn_of_eval_parts
from torchbed.engine.optim.schedule import Schedule
from torchbed.engine.parallel import Strategy
from torchbed.engine.preflight import Preflight
from torchbed.engine.profiler import Profiler
from torchbed.engine.status import Wishes
from torchbed.engine.update import UpdaterLike, Window
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted
from torchbed.utils.monitor import describe_drift

log = logging.getLogger(__name__)


@dataclass
class Result:
    """What `Trainer.fit` returns. `train.py` writes each field to `result.json`."""

    metrics: dict[str, float]  # of the best checkpoint
    global_step: int
    epoch: int
    best_step: int
    seed: int


@dataclass
class Loop:
    """`Trainer.fit` builds these parts and calls `fit`."""

    context: Context  # what callbacks see
    strategy: Strategy  # spreads the task over the devices
    cursor: Cursor  # the position in the training data
    updater: UpdaterLike  # forward, backward, clip, step
    schedules: list[Schedule]  # the optimizers with their schedulers
    evaluator: Evaluator
    hooks: Hooks  # calls the callbacks
    metrics: MetricBuffer  # feeds the loggers
    checkpointer: Checkpointer
    preflight: Preflight
    profiler: Profiler
    seed: int

    def __post_init__(self) -> None:
        self.runtime = self.strategy.runtime  # the device and the ranks
        self.settings, self.progress = self.runtime.settings, self.context.progress
        self.task_progress = self.context.task.trainer_progress
        self.step_schedules = [each for each in self.schedules if each.interval == "step"]
        self.epoch_schedules = [each for each in self.schedules if each.interval == "epoch"]
        self.has_unsaved_changes = self.is_first_update = True
        self.clock = time.monotonic()  # when `progress.seconds` was last brought up to date

    def fit(self, saved: Checkpoint | None, test: bool) -> Result:
        self._set_up(saved, test)
        try:
            with self.checkpointer.in_use(), naming_hung_ranks():
                self._start(saved)
                with self.profiler.running(self.context.folder):
                    self._train()
                result = self._final_scores(test)
                self.hooks.observe("on_result")
                self.metrics.write_row()
        except BaseException as error:
            self.metrics.finish("interrupted" if isinstance(error, Interrupted) else "failed", {})
            raise
        self.metrics.finish("finished", result.metrics)
        return result

    def _set_up(self, saved: Checkpoint | None, test: bool) -> None:
        """Loads the state and checks the task. Nothing is written yet."""
        self._set_task_progress()
        if saved:
            self.checkpointer.restore(saved)
            self.has_unsaved_changes = not self.checkpointer.is_up_to_date(saved)
            timing.check_limits(self.settings, self.progress)
        self.context.steps_per_epoch = self.cursor.steps_per_epoch
        self.hooks.call("on_setup")
        self.preflight.run(test)

    def _start(self, saved: Checkpoint | None) -> None:
        self.checkpointer.seed_rank(saved)
        self.metrics.start_loggers()
        self.hooks.call("on_fit_start")
        self.checkpointer.seed_rank(saved)  # again, since loggers and callbacks may have drawn
        if saved:
            self.context.row.clear()  # what `on_fit_start` logs was logged before the stop
            self._save()  # only writes if the run has a new folder or a changed config
        elif self.settings.validate_on_start:
            self.metrics.record(self._validate())
        self.metrics.write_row()

    def _train(self) -> None:
        """Trains until a limit, a callback or a signal says stop, and saves."""
        self.clock = time.monotonic()
        try:
            if not self.progress.epoch_done:  # a signal may have cut a validation short
                self._validate_if_due()
                if self.cursor.exhausted:
                    self._end_epoch()
            self._train_epochs()
        except Interrupted:
            self._save()
            raise
        self.metrics.flush()
        timing.check_has_trained(self.settings, self.progress, self._seconds())
        self._save()

    def _train_epochs(self) -> None:
        while not self._save_and_check_stop(wait=True):
            if self.progress.epoch_done:
                self._start_epoch()
            self._set_task_progress()
            for window in self.cursor.windows():
                self._train_step(window)
                if self.settings.val_check_interval:
                    self._validate_if_due()
                if not self.cursor.exhausted and self._save_and_check_stop(wait=False):
                    return
            self._end_epoch()

    def _start_epoch(self) -> None:
        self.progress.epoch += 1
        self.progress.epoch_done = False
        self.progress.step_in_epoch = 0
        if self.progress.epoch > 0:  # the cursor is built at epoch 0
            self.cursor.start_epoch(self.progress.epoch)
        self.context.steps_per_epoch = self.cursor.steps_per_epoch
        self.hooks.call("on_epoch_start")
        self.metrics.write_row()

    def _train_step(self, window: Window) -> None:
        context, progress = self.context, self.progress
        # Schedulers step for the previous update only now, so that its hooks saw its rate.
        if progress.step > 0:
            for schedule in self.step_schedules:
                if progress.step % schedule.every == 0:
                    schedule.advance()
        progress.step += 1
        progress.step_in_epoch += 1
        self.has_unsaved_changes = True
        context.logging = progress.step % self.settings.log_every_n_steps == 0
        context.skipped = True  # until an optimizer steps

        results = self.updater.update(window)

        if self.is_first_update:
            self.is_first_update = False
            self.strategy.check_weights()
        self.task_progress.finish_step()
        self.metrics.add(results, self.cursor.samples)
        if context.logging:  # the only updates at which the host waits for the device
            self.metrics.record(self.metrics.step_values())
        self.hooks.call("on_step_end")
        if context.row:
            self.metrics.write_row()

    def _set_task_progress(self) -> None:
        context, progress = self.context, self.progress
        self.task_progress.set(
            progress.step, max(progress.epoch, 0), context.total_steps, context.max_epochs
        )

    def _end_epoch(self) -> None:
        progress = self.progress
        warn_of_eval_parts(self.context.task, self.context.task.eval_parts)
        training = self._epoch_values()
        validation = self._validate() if timing.validates_epoch(self.settings, progress) else {}
        # No signal acts from here on, so the epoch ends exactly once.
        self.metrics.record(training | validation)
        self.metrics.reset_epoch()
        progress.epoch_done = self.has_unsaved_changes = True
        if validation:
            progress.validated_step = progress.step
            self.hooks.observe("on_validation_end")
        self.hooks.observe("on_epoch_end")
        was_validated = progress.validated_step > progress.step - progress.step_in_epoch
        for schedule in self.epoch_schedules:
            schedule.end_epoch(self.context.metrics, was_validated)
        self.metrics.write_row()

    def _epoch_values(self) -> dict[str, Any]:
        with self.strategy.running_hook():
            return self.metrics.epoch_values()

    def _validate_if_due(self) -> None:
        is_due = timing.validates_step(self.settings, self.progress, self.cursor.steps_per_epoch)
        if is_due and (validation := self._validate()):
            self.metrics.record(validation)
            self.progress.validated_step = self.progress.step
            self.has_unsaved_changes = True
            self.hooks.observe("on_validation_end")
            self.metrics.write_row()

    def _validate(self) -> dict[str, Any]:
        self.metrics.flush()  # raises `Diverged` if a loss wasn't finite
        return self.evaluator.run("val", self.hooks.evaluation_weights())

    def _save_and_check_stop(self, wait: bool) -> bool:
        """Saves if a callback asked, raises if a signal came, and says whether to stop."""
        # Only the main rank's time counts, since that is the one in the checkpoints.
        seconds = self._seconds() if self.settings.max_time and self.runtime.is_main else 0
        has_ended = timing.ended_by(self.settings, self.progress, seconds) is not None
        stop = has_ended or not self.settings.limit_train_batches
        # Ranks notice signals and clocks at different steps, so they have to agree.
        signum, save = signals.received, self.context.save_requested
        if self.runtime.world_size > 1:
            signum, save, stop = self.runtime.status.agree(Wishes(signum, save, stop), wait)
        if signum:
            raise Interrupted(signum)
        if save:
            self._save()
        return stop

    def _seconds(self) -> float:
        return self.progress.seconds + time.monotonic() - self.clock

    def _save(self) -> None:
        self.metrics.flush()
        self.context.save_requested = False
        if self.has_unsaved_changes:
            self.strategy.check_weights()
            self.progress.seconds, self.clock = self._seconds(), time.monotonic()
            self.checkpointer.save()
            self.has_unsaved_changes = False

    def _final_scores(self, test: bool) -> Result:
        """Validates the final weights, then scores the best. None of this is saved."""
        context, progress = self.context, self.progress
        if not progress.epoch_done and progress.step_in_epoch:
            self.metrics.record(self._epoch_values())
        if progress.validated_step != progress.step:
            context.metrics = of_stage("train", context.metrics)
            self.metrics.record(self._validate())
        self.hooks.observe("on_fit_end")
        self.metrics.write_row()

        best = self.checkpointer.best()
        scores = of_stage("train", best.metrics) | of_stage("val", best.metrics)
        if best.step != progress.step:
            validation = scalars_of(self.evaluator.run("val", best.weights, best.progress))
            if context.parent and (drift := describe_drift(scores, validation)):
                log.warning(
                    "The best checkpoint was chosen under other settings or code: %s", drift
                )
            scores = of_stage("train", scores) | validation
        if test:
            values = self.evaluator.run("test", best.weights, best.progress)
            scores |= scalars_of(values)
            self.metrics.record(values)
            self.metrics.write_row()
        return Result(
            metrics=scores,
            global_step=progress.step,
            epoch=max(progress.epoch, 0),
            best_step=best.step,
            seed=self.seed,
        )
