"""One fit from top to bottom: resume, train and validate each epoch, and score the best weights."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from torchbed import extras
from torchbed.engine import rng
from torchbed.engine.batches import Window
from torchbed.engine.callback import Context, Logger
from torchbed.engine.checkpointer import Checkpointer
from torchbed.engine.checkpoints import Checkpoint
from torchbed.engine.cursor import Cursor
from torchbed.engine.data import overrides
from torchbed.engine.distributed import Requests
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.hooks import Hooks, Logs
from torchbed.engine.loggable import scalars_of
from torchbed.engine.metrics import TrainingMetrics, of_stage
from torchbed.engine.modules import warn_of_eval_parts
from torchbed.engine.monitors import Monitors
from torchbed.engine.optim import make_optimizations
from torchbed.engine.progress import RunLength
from torchbed.engine.rendezvous import naming_hung_ranks
from torchbed.engine.schedule import Schedule
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Task
from torchbed.engine.update import Updater
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted, say_once, warn_once
from torchbed.utils.monitor import describe_drift
from torchbed.utils.nested import lookup

log = logging.getLogger(__name__)


@dataclass
class Result:
    """What `Trainer.fit` returns. `train.py` writes each field to `result.json`."""

    metrics: dict[str, float]  # of the best checkpoint
    global_step: int
    epoch: int
    best_step: int
    seed: int


class Fit:
    def __init__(
        self, strategy: Strategy, cursor: Cursor, context: Context, loggers: dict[str, Logger]
    ) -> None:
        self.strategy = strategy  # runs the task on one device or on several
        self.cursor = cursor  # yields the training batches, and knows the position in them
        self.context = context  # what callbacks see
        self.task, self.progress = context.task, context.progress
        self.runtime, self.settings = strategy.runtime, strategy.settings

        self.length = length = RunLength.of(self.settings, cursor.steps_per_epoch)
        optimizations = make_optimizations(strategy)
        self.schedules = [Schedule(each, length, self.progress) for each in optimizations]
        context.total_steps = length.steps
        context.optimizers = [each.optimizer for each in optimizations]
        context.schedulers = [each.scheduler.inner for each in self.schedules if each.scheduler]
        context.has_fixed_schedule = any(x.scheduler and not x.monitor for x in self.schedules)

        self.hooks = Hooks(context, strategy)  # calls the callbacks
        self.updater = Updater(optimizations, strategy, self.hooks)
        self.evaluator = Evaluator(strategy, self.hooks, cursor)
        self.train_metrics = TrainingMetrics(strategy, self.progress)
        self.logs = Logs(context, loggers)
        self.monitors = Monitors(context.callbacks, self.schedules)

        # A checkpoint keeps each part's state under its name, beside the task and the progress.
        # The `shared` parts are saved once, and those in `per_rank` by each rank.
        shared: dict[str, Any] = {"means": self.train_metrics.means, "monitors": self.monitors}
        if self.updater.scaler.is_enabled():
            shared["scaler"] = self.updater.scaler
        # A schedule's state includes its optimizer's.
        shared |= {f"optimizer/{index}": each for index, each in enumerate(self.schedules)}
        shared |= {f"callback/{name}": each for name, each in context.callbacks.items()}
        if overrides(context.data, "state_dict"):
            shared["data"] = context.data
        shared |= {f"logger/{name}": each for name, each in self.logs.loggers.items()}
        per_rank = {"cursor": cursor, "task_metrics": strategy.task_metrics}
        self.checkpointer = Checkpointer(strategy, self.hooks, shared, per_rank)

        self.task_has_hook = type(self.task).on_update_end is not Task.on_update_end
        self.has_unsaved_changes = self.is_first_update = True
        self.clock = time.monotonic()  # when `progress.seconds` was last brought up to date
        extras.notify("before_fit", self)

    def run(self, saved: Checkpoint | None, test: bool) -> Result:
        """`saved` is the checkpoint to resume from, and `test` says whether to end with a test."""
        self.prepare(saved, test)
        try:
            with self.checkpointer.using_folder(), naming_hung_ranks():
                self.start(saved)
                self.train()
                result = self.score_best_weights(test)
                self.hooks.call_isolated("on_result")
                self.write_row()
        except BaseException as error:
            self.logs.finish("interrupted" if isinstance(error, Interrupted) else "failed", {})
            raise
        self.logs.finish("finished", result.metrics)
        return result

    def prepare(self, saved: Checkpoint | None, test: bool) -> None:
        """Loads the state, and finds the mistakes that can be found now. It writes nothing."""
        self.task.train()
        self.update_task_progress()
        if saved:
            self.checkpointer.restore(saved)
            self.has_unsaved_changes = not self.checkpointer.is_up_to_date(saved)
            self.progress.refuse_passed_limits(self.settings)
            records = saved["split"], self.context.data.split_record
            then, now = (lookup(each, "contents.val") for each in records)
            self.context.has_new_validation = bool(then and now and then != now)
        self.context.steps_per_epoch = self.cursor.steps_per_epoch
        self.hooks.call("on_setup")
        if saved:  # This comes last, since the data's state or a callback may bring back its split.
            self.checkpointer.restore_ranks(saved)
            self.context.steps_per_epoch = self.cursor.steps_per_epoch
        if test:
            self.evaluator.feeds("test")  # It refuses an empty split.
        if self.context.has_new_validation or self.context.has_new_code:
            self.check_earlier_scores()
        self.check_validation()
        for schedule in self.schedules:
            schedule.check_and_describe()

    def check_earlier_scores(self) -> None:
        """Forgets them if they no longer compare. Repeating the last validation tells for sure."""
        context = self.context
        if self.progress.validated_step == self.progress.step:
            values = self.evaluator.run("val", self.hooks.evaluation_weights())
            context.has_new_validation = bool(describe_drift(context.metrics, scalars_of(values)))
        if not context.has_new_validation:
            return
        log.warning("The validation has changed, so the best score and the patience start anew.")
        context.metrics = of_stage("train", context.metrics)
        self.progress.validated_step = -1
        self.has_unsaved_changes = True
        for schedule in self.schedules:
            schedule.forget_validation()

    def check_validation(self) -> None:
        """Runs the sanity check, which also tells the monitors the names of the metrics."""
        batches, evaluator = self.settings.num_sanity_val_steps, self.evaluator
        has_split = bool(evaluator.feeds("val"))
        if not has_split and self.hooks.listeners["on_evaluate"]:
            evaluator.needs_split = not self.monitors.watch_validation()
            if evaluator.needs_split and not evaluator.feeds("test"):
                say_once(
                    "Without a validation split, on_evaluate runs only if a score that it logs is "
                    "monitored: optimized_metric=val/NAME."
                )
        if not evaluator.has_stage("val"):
            self.monitors.resolve([], {}, is_complete=True)
        elif batches and has_split:
            values = evaluator.run("val", self.hooks.evaluation_weights(), max_batches=batches)
            # `on_evaluate` may log further metrics, but the sanity check doesn't call it.
            is_complete = not self.hooks.listeners["on_evaluate"]
            self.monitors.resolve(scalars_of(values), evaluator.higher_is_better, is_complete)
        else:  # A resumed run knows the names. A new one waits for its first validation.
            names = of_stage("val", self.context.metrics) or None  # None stands for unknown.
            self.monitors.resolve(names, higher_is_better=None, is_complete=False)

    def start(self, saved: Checkpoint | None) -> None:
        # It seeds before the loggers and hooks, and again so that their draws change nothing.
        self.checkpointer.seed_rank(saved)
        self.logs.start()
        self.hooks.call("on_fit_start")
        self.checkpointer.refuse_unsaveable()
        self.checkpointer.seed_rank(saved)
        if saved:
            self.context.row.clear()  # What `on_fit_start` logs was logged before the stop.
            self.save()  # It writes only if the run has a new folder or a changed config.
        elif self.settings.validate_on_start:
            self.logs.record(self.validate())
        self.write_row()

    def train(self) -> None:
        """Trains until a limit, a callback or a signal says stop, and saves."""
        self.clock = time.monotonic()
        try:
            if not self.progress.epoch_done:
                # The run is resuming, and may have been stopped in a validation that is still due.
                self.validate_within_epoch()
                if self.cursor.exhausted:
                    self.end_epoch()
            self.train_epochs()
        except Interrupted:
            self.save()
            raise
        self.train_metrics.flush()
        self.progress.refuse_untrained(self.settings, self.seconds())
        self.save()

    def train_epochs(self) -> None:
        while not self.save_and_check_stop(wait=True):
            if self.progress.epoch_done:
                self.start_epoch()
            self.update_task_progress()
            for window in self.cursor.windows():
                self.run_update(window)
                if self.settings.val_check_interval:
                    self.validate_within_epoch()
                if not self.cursor.exhausted and self.save_and_check_stop(wait=False):
                    return
            self.end_epoch()

    def start_epoch(self) -> None:
        self.progress.epoch += 1
        self.progress.epoch_done = False
        self.progress.step_in_epoch = 0
        self.update_task_progress()
        self.hooks.call("on_epoch_start")
        repeats_first = self.settings.overfit_batches and self.progress.epoch > 0
        if overrides(self.context.data, "start_epoch") and not repeats_first:
            self.hooks.call_data_at_epoch_start()
            self.cursor.awaits_data = False
        self.cursor.start_epoch(self.progress.epoch)
        self.context.steps_per_epoch = steps = self.cursor.steps_per_epoch
        spans_run = any(each.total and each.interval == "step" for each in self.schedules)
        if spans_run and self.length.ends_by_epochs and steps != self.length.steps_per_epoch:
            warn_once(
                "The epochs differ in length, so the run won't end where its learning rate "
                "schedule does. Set trainer.max_steps, and trainer.max_epochs=null."
            )
        self.write_row()

    def run_update(self, window: Window) -> None:
        """Makes one update from the window's batches, and logs it if that is due."""
        context, progress = self.context, self.progress
        if context.has_fixed_schedule:
            # Stepping here, not after the optimizer, lets `on_step_end` see its update's rate.
            for schedule in self.schedules:
                schedule.before_update()
        progress.step += 1
        progress.step_in_epoch += 1
        self.has_unsaved_changes = True
        context.logging = progress.step % self.settings.log_every_n_steps == 0

        results = self.updater.update(window)

        self.task.trainer_progress.finish_step()
        if self.task_has_hook and not context.skipped:
            self.hooks.call_task_after_update()
        if self.is_first_update:
            self.strategy.check_weights()
        self.train_metrics.add(results, self.cursor.samples)
        if context.logging:  # Only at these updates does the host wait for the device.
            self.logs.record(self.train_metrics.step_values())
        self.hooks.call("on_step_end")
        if self.is_first_update:
            self.is_first_update = False
            self.checkpointer.refuse_unsaveable()  # A replay buffer has its first entries now.
        if context.row:
            self.write_row()

    def end_epoch(self) -> None:
        progress = self.progress
        warn_of_eval_parts(self.task, self.task.eval_parts)
        training = self.epoch_values()
        validation = self.validate() if progress.ends_with_validation(self.settings) else {}
        # Nothing below checks for signals, so a resumed run never repeats it.
        self.logs.record(training | validation)
        self.train_metrics.reset()
        progress.epoch_done = self.has_unsaved_changes = True
        if validation:
            self.end_validation()
        self.hooks.call_isolated("on_epoch_end")
        for schedule in self.schedules:
            schedule.after_epoch(self.context.metrics)
        self.write_row()

    def epoch_values(self) -> dict[str, Any]:
        """The `train/` metrics of the epoch so far."""
        with rng.isolated(self.progress.step, self.runtime.device), self.strategy.running_hook():
            values = self.train_metrics.epoch_values()
        if values:
            self.monitors.refuse_missing("train/", scalars_of(values))
        return values

    def validate_within_epoch(self) -> None:
        """Validates if `trainer.val_check_interval` says so."""
        is_due = self.progress.is_validation_due(self.settings, self.cursor.steps_per_epoch)
        if is_due and (validation := self.validate()):
            self.logs.record(validation)
            self.end_validation()
            self.write_row()

    def validate(self) -> dict[str, Any]:
        self.train_metrics.flush()  # It raises `Diverged` if a loss wasn't finite.
        self.task.zero_grad()  # This frees the gradients' memory.
        values = self.evaluator.run("val", self.hooks.evaluation_weights())
        self.monitors.resolve(scalars_of(values), self.evaluator.higher_is_better, is_complete=True)
        return values

    def end_validation(self) -> None:
        self.progress.validated_step = self.progress.step
        self.has_unsaved_changes = True
        self.hooks.call_isolated("on_validation_end")
        for schedule in self.schedules:
            schedule.after_validation(self.context.metrics)

    def save_and_check_stop(self, wait: bool) -> bool:
        """Saves if a callback asked, raises if a signal came, and says whether to stop.

        With `wait`, the ranks wait for each other, so that a request of any one acts at once.
        Without it, a request that only some ranks have acts one update later.
        """
        settings = self.settings
        # Only the main rank's time counts, since that is the one in the checkpoints.
        seconds = self.seconds() if settings.max_time and self.runtime.is_main else 0
        stop = bool(self.progress.ended_by(settings, seconds)) or settings.limit_train_batches == 0
        signum, save = signals.received, self.context.save_requested
        if self.runtime.world_size > 1:  # Ranks notice signals at different steps.
            signum, save, stop = self.runtime.status.agree(Requests(signum, save, stop), wait)
        if signum:
            raise Interrupted(signum)
        if save:
            self.save()
        return stop

    def save(self) -> None:
        """Writes `last.ckpt`, unless that is up to date."""
        self.train_metrics.flush()
        self.context.save_requested = False
        if self.has_unsaved_changes:
            self.task.zero_grad()
            self.strategy.check_weights()
            self.progress.seconds, self.clock = self.seconds(), time.monotonic()
            self.checkpointer.save()
            self.has_unsaved_changes = False

    def score_best_weights(self, test: bool) -> Result:
        """Validates the final weights, then scores the best. None of this is saved."""
        context, progress = self.context, self.progress
        if not progress.epoch_done and progress.step_in_epoch:
            self.logs.record(self.epoch_values())
        if progress.validated_step != progress.step:
            context.metrics = of_stage("train", context.metrics)  # The rest is of older weights.
            self.logs.record(self.validate())
        self.hooks.call_isolated("on_fit_end")  # `ModelCheckpoint` names the best checkpoint here.
        self.write_row()

        best = self.checkpointer.best()
        scores = of_stage("train", best.metrics) | of_stage("val", best.metrics)
        if best.step != progress.step:
            validation = scalars_of(self.evaluator.run("val", best.weights, best.progress))
            if context.parent and (drift := describe_drift(scores, validation)):
                causes = "; ".join(context.changes) or "nothing that was recorded"
                log.warning("The best checkpoint's %s Changed since: %s.", drift, causes)
            scores = of_stage("train", scores) | validation
        if test:
            values = self.evaluator.run("test", best.weights, best.progress)
            scores |= scalars_of(values)
            self.logs.record(values)
            self.write_row()
        return Result(scores, progress.step, max(progress.epoch, 0), best.step, self.strategy.seed)

    def write_row(self) -> None:
        """Sends the loggers what has been logged since the last row."""
        self.checkpointer.check_folder()
        self.logs.write_row()

    def update_task_progress(self) -> None:
        step, epoch = self.progress.step, max(self.progress.epoch, 0)
        totals = self.context.total_steps, self.context.max_epochs
        self.task.trainer_progress.set(step, epoch, *totals)

    def seconds(self) -> float:
        """The time of training so far, over all starts of the run."""
        return self.progress.seconds + time.monotonic() - self.clock
