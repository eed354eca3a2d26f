"""The fit loop: the order of events."""

import time
from dataclasses import dataclass
from typing import Any

from torchbed.engine.batches import Part
from torchbed.engine.contracts import Context
from torchbed.engine.cursor import Cursor
from torchbed.engine.evaluate import Evaluator
from torchbed.engine.hooks import Hooks
from torchbed.engine.journal import Journal
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import Runtime
from torchbed.engine.schedule import Schedule
from torchbed.engine.state import State
from torchbed.engine.update import Updater
from torchbed.utils import signals
from torchbed.utils.errors import Interrupted
from torchbed.utils.runs import checkpoint_path


@dataclass
class Loop:
    context: Context
    runtime: Runtime
    cursor: Cursor
    updater: Updater
    schedules: list[Schedule]
    evaluator: Evaluator
    hooks: Hooks
    journal: Journal
    state: State
    profiler: Profiler

    def __post_init__(self) -> None:
        self.settings, self.progress = self.runtime.settings, self.context.progress
        self.by_step = [schedule for schedule in self.schedules if schedule.interval == "step"]
        self.by_epoch = [schedule for schedule in self.schedules if schedule.interval == "epoch"]
        self.unsaved = True
        self.clock = time.monotonic()
        self._evaluate = self.profiler.timed("validation", self.evaluator.run)
        self._write = self.profiler.timed("saving", self.state.save)

    def train(self) -> None:
        """Trains until a limit or a callback says stop, and saves. A signal also saves."""
        self.clock = time.monotonic()
        try:
            if not self.progress.epoch_done:  # a signal may have cut a validation short
                self._validate_if_due()
                if self.cursor.exhausted:
                    self._end_epoch()
            self._run_epochs()
        except Interrupted:
            self.save()
            raise
        self.save()

    def _run_epochs(self) -> None:
        while not self._should_stop():
            if self.progress.epoch_done:
                self._start_epoch()
            for window in self.profiler.timed_items("data", self.cursor.updates()):
                self._update(window)
                if self.settings.val_check_interval:
                    self._validate_if_due()
                if not self.cursor.exhausted and self._should_stop():
                    return
            self._end_epoch()

    def _start_epoch(self) -> None:
        progress = self.progress
        progress.epoch, progress.epoch_done, progress.step_in_epoch = progress.epoch + 1, False, 0
        if progress.epoch:
            self.cursor.open(progress.epoch)
        self.context.steps_per_epoch = self.cursor.steps_per_epoch
        self.hooks.call("on_epoch_start")
        self.journal.write_row()

    def _update(self, window: list[Part]) -> None:
        context, progress, journal = self.context, self.progress, self.journal
        if progress.step:  # late, so that callbacks see the rate that the last update used
            for schedule in self.by_step:
                schedule.advance()
        progress.step += 1
        progress.step_in_epoch += 1
        self.unsaved = True
        context.logging = progress.step % self.settings.log_every_n_steps == 0
        journal.pending.append((progress.step, self.updater.update(window, self.cursor.hidden)))
        if context.logging:  # the only updates at which the host reads the device
            journal.record({f"train/{name}_step": x for name, x in journal.settle().items()})
        self.hooks.call("on_step_end")
        if context.row:
            journal.write_row()

    def _end_epoch(self) -> None:
        progress, metrics = self.progress, self.context.metrics
        values = self.journal.epoch_values()
        validates = not self.settings.val_check_interval and self._is_validation_epoch()
        validation = self.validate() if validates else {}
        # From here on nothing is interrupted, so the epoch ends exactly once.
        self.journal.record(values | validation)
        self.journal.epoch.clear()
        progress.epoch_done = self.unsaved = True
        if validation:
            progress.validated_step = progress.step
            self.hooks.call("on_validation_end")
        self.hooks.call("on_epoch_end")
        validated = progress.validated_step > progress.step - progress.step_in_epoch
        for schedule in self.by_epoch:
            if schedule.monitor is None:
                schedule.advance()
            elif validated or not schedule.monitor.on_validation:
                schedule.advance(metrics[str(schedule.monitor.name)])
        self.journal.write_row()

    def validate(self, max_batches: int | None = None) -> dict[str, Any]:
        self.journal.settle()  # a diverged run is not worth validating
        return self._evaluate("val", self.hooks.evaluation_weights(), max_batches)

    def _validate_if_due(self) -> None:
        if self._is_validation_step() and (validation := self.validate()):
            self.journal.record(validation)
            self.progress.validated_step, self.unsaved = self.progress.step, True
            self.hooks.call("on_validation_end")
            self.journal.write_row()

    def _is_validation_epoch(self) -> bool:
        every = self.settings.check_val_every_n_epoch
        return every is not None and (self.progress.epoch + 1) % every == 0

    def _is_validation_step(self) -> bool:
        interval, progress = self.settings.val_check_interval, self.progress
        if not interval or progress.validated_step == progress.step or not progress.step_in_epoch:
            return False
        if self.settings.check_val_every_n_epoch and not self._is_validation_epoch():
            return False
        if isinstance(interval, int):
            return progress.step % interval == 0
        steps = interval * (self.cursor.steps_per_epoch or 1) - 1e-9
        return progress.step_in_epoch // steps > (progress.step_in_epoch - 1) // steps

    def _should_stop(self) -> bool:
        """Ranks hear of signals and clocks at different steps: here they agree, and act."""
        settings, progress = self.settings, self.progress
        stop = bool(
            (settings.max_steps and progress.step >= settings.max_steps)
            or (settings.max_epochs and progress.full_epochs >= settings.max_epochs)
            or (progress.stop_requests and progress.full_epochs >= settings.min_epochs)
            or (settings.max_seconds and self._seconds() >= settings.max_seconds)
            or not settings.limit_train_batches
        )
        signum, save, stops = self.runtime.largest(
            signals.received, self.context.save_requested, stop
        )
        if signum:
            raise Interrupted(signum)
        if save:
            self.save()
        return bool(stops)

    def _seconds(self) -> float:
        return self.progress.seconds + time.monotonic() - self.clock

    def save(self) -> None:
        self.journal.settle()
        self.context.save_requested = False
        if self.unsaved and self.context.folder:
            self.progress.seconds, self.clock = self._seconds(), time.monotonic()
            path = checkpoint_path(self.context.folder, "last")
            self._write(path, self.hooks.evaluation_weights())
            self.unsaved = False
            self.hooks.call("on_save")
