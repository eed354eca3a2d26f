"""Buffers metrics and sends them to the loggers."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchbed.engine import rng
from torchbed.engine.contracts import Context, Logger
from torchbed.engine.folder_watch import FolderWatch
from torchbed.engine.loggable import as_loggable, loggables_of, scalars_of
from torchbed.engine.metrics import Means
from torchbed.engine.outbox import Outbox
from torchbed.engine.runtime import Runtime
from torchbed.engine.step_output import StepResult
from torchbed.utils.errors import Diverged
from torchbed.utils.runs import run_folder_of


class MetricBuffer:
    def __init__(
        self,
        context: Context,
        runtime: Runtime,
        loggers: Mapping[str, Logger],
        folder_watch: FolderWatch,
    ) -> None:
        self.context, self.runtime, self.folder_watch = context, runtime, folder_watch
        self.loggers = dict(loggers) if runtime.is_main else {}
        self.epoch_means = Means()
        # For each update: its number, this rank's samples, and its results.
        self._pending: list[tuple[int, int, list[StepResult]]] = []
        self._outboxes: list[Outbox] = []  # of the loggers that have been started

    def start_loggers(self) -> None:
        context = self.context
        source = context.parent and run_folder_of(context.parent)
        for name, logger in self.loggers.items():
            outbox = Outbox(name, logger)
            outbox.send("start", context.folder or Path(), context.config, source)
            self._outboxes.append(outbox)

    def add(self, results: list[StepResult], samples: int) -> None:
        """Takes one update's results, without waiting for the device."""
        self._pending.append((self.context.progress.step, samples, results))

    def flush(self) -> list[StepResult]:
        """Adds all ranks' pending results to the epoch's means, and returns the latest update's."""
        if not self._pending:
            return []
        own, self._pending, progress = self._pending, [], self.context.progress
        for _, _, results in own:
            results[:] = map(StepResult.on_host, results)
        # Step by step, so that the sums don't depend on when the buffer is flushed.
        for entries in zip(*self.runtime.all_gather_object(own), strict=True):
            step, results, is_empty, weight = entries[0][0], [], True, 0.0
            for _, samples, of_rank in entries:
                progress.samples += samples
                results += of_rank
            for result in results:
                if result.weight != 0:
                    if not math.isfinite(result.loss):
                        raise Diverged(f"The loss is {result.loss} at step {step}.")
                    is_empty, weight = False, weight + (result.weight or 0)
            progress.empty_steps += is_empty
            progress.loss_weight += weight
            self.epoch_means.add(results)
        return results

    def step_values(self) -> dict[str, float]:
        means = Means().add(self.flush())
        counted = {name: x for name, x in means.result().items() if means.sums[name][1] != 0}
        return {f"train/{name}_step": value for name, value in counted.items()}

    def epoch_values(self) -> dict[str, Any]:
        self.flush()
        if not (means := self.epoch_means.result()):
            return {}  # every batch was skipped
        with rng.isolated(self.context.progress.step, self.runtime.device):
            extra = self.context.task.reduce_epoch("train", dict(means), self.epoch_means.outputs)
        return loggables_of({**means, **extra}, "train/")

    def reset_epoch(self) -> None:
        self.epoch_means.clear()

    def record(self, values: Mapping[str, Any]) -> None:
        """Adds to the next row, and shows the scalars to the callbacks."""
        self.context.row.update(values)
        self.context.metrics.update(scalars_of(values))

    def write_row(self) -> None:
        self.folder_watch.check()
        row, self.context.row = self.context.row, {}
        step, epoch = self.context.progress.step, max(self.context.progress.epoch, 0)
        if scalars := scalars_of(row):
            self.context.metrics.update(scalars)
            self._call_loggers("log_scalars", scalars, step, epoch)
        for name in sorted(row.keys() - scalars.keys()):
            method = "log_text" if isinstance(row[name], str) else "log_image"
            self._call_loggers(method, name, as_loggable(name, row[name]), step)

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self._call_loggers("finish", status, metrics)

    def _call_loggers(self, method: str, *args: Any) -> None:
        for outbox in self._outboxes:
            outbox.send(method, *args)
