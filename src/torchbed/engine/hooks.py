"""Calls the callbacks and the loggers, and keeps them from changing the training by accident."""

import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import rng
from torchbed.engine.callback import Callback, Context, Logger
from torchbed.engine.data import has_sharded
from torchbed.engine.loggable import as_loggable, scalars_of
from torchbed.engine.modules import restoring_state, restoring_training_mode, with_aliases
from torchbed.engine.strategy import Strategy
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.runs import run_folder_of

log = logging.getLogger(__name__)

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks:
    def __init__(self, context: Context, strategy: Strategy) -> None:
        self.context, self.strategy, self.device = context, strategy, strategy.runtime.device
        self.callbacks: dict[str, Callback] = {}
        # For each hook, the methods of the callbacks that override it, by the callbacks' names.
        self.listeners: dict[str, dict[str, Callable[[Context], None]]] = {x: {} for x in HOOKS}
        for name, callback in reversed(context.callbacks.items()):
            self.prepend(name, callback)

    def prepend(self, name: str, callback: Callback) -> None:
        """Puts a callback before the others. An extra adds its own this way."""
        _refuse_unknown_hooks(callback)
        self.callbacks = {name: callback, **self.callbacks}
        for hook, others in self.listeners.items():
            if getattr(type(callback), hook) is not getattr(Callback, hook):
                self.listeners[hook] = {name: getattr(callback, hook), **others}

    def call(self, hook: str) -> None:
        """Calls a hook that takes part in the training, and so shares its random numbers."""
        context, task = self.context, self.context.task
        with self.strategy.running_hook():
            for context.caller, method in self.listeners[hook].items():
                method(context)
                if not task.training:  # The callback has sampled, and left eval mode on.
                    task.train()

    def call_isolated(self, hook: str) -> None:
        """Calls a hook that only looks at results. It gets random numbers of its own."""
        context, strategy = self.context, self.strategy
        for context.caller, method in self.listeners[hook].items():
            seed = rng.derive(strategy.seed, hook, context.caller, context.progress.step)
            with (
                rng.isolated(seed, self.device),
                restoring_training_mode(context.task),
                strategy.running_hook(),
            ):
                method(context)

    def call_task_after_update(self) -> None:
        with torch.no_grad(), self.strategy.running_hook():
            self.context.task.on_update_end()

    def call_data_at_epoch_start(self) -> None:
        """The ranks get the same buffers and random numbers, unless each makes its own data."""
        context, strategy = self.context, self.strategy
        rank = strategy.runtime.rank if has_sharded(context.data, "train") else 0
        seed = rng.derive(strategy.seed, "start_epoch", context.progress.epoch, rank)
        with (
            rng.isolated(seed, self.device),
            restoring_training_mode(context.task),
            strategy.evaluating(),
            strategy.running_hook(),
        ):
            context.data.start_epoch(context.progress.epoch, context.task)

    def call_on_evaluate(
        self, stage: str, batches: Callable[[Any], Iterator[Any]]
    ) -> dict[str, Any]:
        """Returns what the callbacks log. All ranks get the main rank's scalars."""
        if not self.listeners["on_evaluate"]:
            return {}
        context, strategy = (
            replace(self.context, row={}, stage=stage, batches=batches),
            self.strategy,
        )
        scored = context.task.trainer_progress
        if scored.step != context.progress.step:  # The best checkpoint is being scored.
            context.progress = replace(context.progress, step=scored.step, epoch=scored.epoch)
        for context.caller, method in self.listeners["on_evaluate"].items():
            # It draws the same each time, so that equal weights get equal scores.
            seed = rng.derive(strategy.seed, stage, context.caller)
            with (
                rng.isolated(seed, self.device),
                restoring_state(context.task, parameters=False),
                strategy.running_hook(),
            ):
                method(context)
        self.context.save_requested |= context.save_requested
        logged = {re.sub("^(val/|test/)?", f"{stage}/", n): x for n, x in context.row.items()}
        own_scalars = scalars_of(logged)
        media = {name: value for name, value in logged.items() if name not in own_scalars}
        return media | strategy.runtime.broadcast_object(own_scalars)

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The weights that callbacks such as `EMA` want to have scored and saved."""
        weights: dict[str, Tensor] = {}
        for callback in self.callbacks.values():
            weights |= with_aliases(self.context.task, callback.evaluation_weights())
        return weights


class Logs:
    """Sends rows to the loggers, on the main rank. One that fails doesn't end the training."""

    def __init__(self, context: Context, loggers: Mapping[str, Logger]) -> None:
        self.context = context
        self.loggers = dict(loggers) if context.is_main else {}
        self._started: dict[str, Logger] = {}
        self._failed: set[str] = set()

    def start(self) -> None:
        context = self.context
        source = context.parent and run_folder_of(context.parent)
        for name, logger in self.loggers.items():
            logger.start(context.folder or Path(), context.config, source)
            self._started[name] = logger

    def record(self, values: Mapping[str, Any]) -> None:
        """Adds to the next row, and shows the scalars to the callbacks."""
        self.context.row.update(values)
        self.context.metrics.update(scalars_of(values))

    def write_row(self) -> None:
        row, self.context.row = self.context.row, {}
        step, epoch = self.context.progress.step, max(self.context.progress.epoch, 0)
        if scalars := scalars_of(row):
            self.context.metrics.update(scalars)
            self._call("log_scalars", scalars, step, epoch)
        for name in sorted(row.keys() - scalars.keys()):
            method = "log_text" if isinstance(row[name], str) else "log_image"
            self._call(method, name, as_loggable(name, row[name]), step)

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self._call("finish", status, metrics)

    def _call(self, method: str, *args: Any) -> None:
        for name, logger in self._started.items():
            try:
                getattr(logger, method)(*args)
            except Exception as error:
                log.debug("Logger %s failed", name, exc_info=True)
                if name not in self._failed:
                    self._failed.add(name)
                    log.warning("Logger %s failed, and training goes on: %s", name, error)


def _refuse_unknown_hooks(callback: Callback) -> None:
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in HOOKS:
            raise UsageError(
                f"{kind.__name__}.{name} would never be called. {suggest(name, HOOKS)}"
            )
        if name in HOOKS and "pl_module" in inspect.signature(getattr(callback, name)).parameters:
            raise UsageError(f"{kind.__name__}.{name} gets one argument: the context.")
