"""Calls the callbacks, and keeps them from changing the training by accident."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from torchbed.engine import rng
from torchbed.engine.contracts import Callback, Context
from torchbed.engine.loggable import scalars_of
from torchbed.engine.modules import sampling_undone, unchanged, with_aliases
from torchbed.engine.runtime import Runtime
from torchbed.engine.spectral_norm import with_spectral_vectors
from torchbed.utils.errors import UsageError, suggest

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks:
    def __init__(
        self,
        callbacks: Mapping[str, Callback],
        context: Context,
        runtime: Runtime,
        seed: int,
        around: Callable[[], AbstractContextManager[Any]],  # the strategy's `running_hook`
    ) -> None:
        self.callbacks, self.context, self.runtime, self.seed = callbacks, context, runtime, seed
        self.around = around
        for callback in callbacks.values():
            _refuse_unknown_hooks(callback)
        # Only the hooks that a callback overrides, so that the others cost nothing.
        self._listeners = {
            hook: {
                name: getattr(callback, hook)
                for name, callback in callbacks.items()
                if getattr(type(callback), hook) is not getattr(Callback, hook)
            }
            for hook in HOOKS
        }

    def listeners(self, hook: str) -> list[str]:
        return list(self._listeners[hook])

    def call(self, hook: str) -> None:
        """For the hooks that take part in training. They share its randomness."""
        context, task = self.context, self.context.task
        for context.caller, method in self._listeners[hook].items():
            with self.around():
                method(context)
            if not task.training:  # it has sampled, and left eval mode on
                task.train()

    def observe(self, hook: str) -> None:
        """For the hooks that look at results. How often they run must not change the training."""
        context = self.context
        for context.caller, method in self._listeners[hook].items():
            seed = rng.derive(self.seed, hook, context.caller, context.progress.step)
            with (
                rng.isolated(seed, self.runtime.device),
                sampling_undone(context.task),
                self.around(),
            ):
                method(context)

    def evaluate(self, stage: str, batches: Callable[[Any], Iterator[Any]]) -> dict[str, Any]:
        """What `on_evaluate` logs. All ranks get the main rank's scalars."""
        if not self._listeners["on_evaluate"]:
            return {}
        context = replace(self.context, row={}, stage=stage, batches=batches)
        scored = context.task.trainer_progress
        if scored.step != context.progress.step:  # the best checkpoint's, at the end of a fit
            context.progress = replace(context.progress, step=scored.step, epoch=scored.epoch)
        for context.caller, method in self._listeners["on_evaluate"].items():
            # The same draws each time, so that equal weights get equal scores.
            seed = rng.derive(self.seed, stage, context.caller)
            with (
                rng.isolated(seed, self.runtime.device),
                unchanged(context.task),
                self.around(),
            ):
                method(context)
        self.context.save_requested |= context.save_requested
        logged = {re.sub("^(val/|test/)?", f"{stage}/", n): x for n, x in context.row.items()}
        own_scalars = scalars_of(logged)
        media = {name: value for name, value in logged.items() if name not in own_scalars}
        return media | self.runtime.from_main(own_scalars)

    def evaluation_weights(self) -> dict[str, Tensor]:
        task = self.context.task
        weights: dict[str, Tensor] = {}
        for callback in self.callbacks.values():
            weights |= with_aliases(task, callback.evaluation_weights())
        return weights and with_aliases(task, with_spectral_vectors(task, weights))


def _refuse_unknown_hooks(callback: Callback) -> None:
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in HOOKS:
            raise UsageError(
                f"{kind.__name__}.{name} would never be called. {suggest(name, HOOKS)}"
            )
        if name in HOOKS and "pl_module" in inspect.signature(getattr(callback, name)).parameters:
            raise UsageError(f"{kind.__name__}.{name} gets one argument: the context.")
