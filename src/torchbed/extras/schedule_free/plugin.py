"""For optimizers with `train()` and `eval()`, which train at one point and score at another."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from torchbed.callbacks.spectral_norm import with_spectral_vectors
from torchbed.engine import Callback, Context, rng
from torchbed.engine.cursor import can_read_alone, read_alone
from torchbed.engine.fit import Fit
from torchbed.engine.modules import restoring_state, with_aliases
from torchbed.engine.optim import parameters_of
from torchbed.engine.weights import overlay_weights
from torchbed.utils.errors import say_once, warn_once

STATISTICS_BATCHES = 50  # The authors of schedule-free learning advise this for BatchNorm.


def before_fit(fit: Fit) -> None:
    optimizers = [
        optimizer
        for optimizer in fit.context.optimizers
        if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
    ]
    if optimizers:
        fit.hooks.prepend("(evaluation point)", EvaluationPoint(optimizers, fit))


class EvaluationPoint(Callback):
    """Supplies that point as the evaluation weights, as `EMA` supplies its average."""

    def __init__(self, optimizers: list[Any], fit: Fit) -> None:
        self.optimizers, self.fit = optimizers, fit
        self._weights: dict[str, Tensor] = {}  # They hold until the next update.
        for optimizer in optimizers:
            optimizer.train()  # It has no state yet. Later, this call would move the weights.

    def on_result(self, context: Context) -> None:
        """The fit leaves the task at that point."""
        overlay_weights(context.task, with_aliases(context.task, self.evaluation_weights()))

    def on_step_end(self, context: Context) -> None:
        self._weights = {}

    def evaluation_weights(self) -> dict[str, Tensor]:
        task = self.fit.task
        if not self._weights:
            with self._at_point(), restoring_state(task, parameters=False):
                statistics = self._measure_statistics()
                moved = {id(each) for each in (*parameters_of(self.optimizers), *statistics)}
                entries = task.state_dict(keep_vars=True).items()
                self._weights = {n: x.detach().clone() for n, x in entries if id(x) in moved}
        return with_spectral_vectors(task, self._weights)

    @contextmanager
    def _at_point(self) -> Iterator[None]:
        """The way back is a copy, since `train()` rounds, and validating must change nothing."""
        parameters = parameters_of(self.optimizers)
        trained = [parameter.detach().clone() for parameter in parameters]
        groups = [(group, dict(group)) for each in self.optimizers for group in each.param_groups]
        try:
            for optimizer in self.optimizers:
                optimizer.eval()
            yield
        finally:
            for optimizer in self.optimizers:
                optimizer.train()
            for group, before in groups:
                group.update(before)
            with torch.no_grad():
                for parameter, value in zip(parameters, trained, strict=True):
                    parameter.copy_(value)

    def _measure_statistics(self) -> list[Tensor]:
        """BatchNorm's running statistics were taken at the training point, and don't fit here."""
        cursor, parts = self.fit.cursor, self.fit.task.modules()
        norms = [p for p in parts if p.training and getattr(p, "running_mean", None) is not None]
        if not norms:
            return []
        if not can_read_alone(cursor.feed.split, cursor.data, cursor.runtime, "train"):
            warn_once(
                "With this optimizer, BatchNorm's statistics should be measured again before each "
                "evaluation. That needs a Dataset as data.train, so the scores may be too low."
            )
            return []
        say_once(
            f"Before each evaluation, BatchNorm's statistics are measured again on up to "
            f"{STATISTICS_BATCHES} training batches, as this optimizer needs."
        )
        options = cursor.options._replace(limit=STATISTICS_BATCHES)
        objectives = [each.name for each in self.fit.updater.objectives]
        batches = read_alone(cursor.feed.split, cursor.data, cursor.runtime, options)
        with rng.isolated(options.seed, cursor.runtime.device), closing(batches):
            for batch in batches:
                self.fit.strategy.run_forward_only(batch, objectives)
        return [buffer for norm in norms for buffer in norm.buffers(recurse=False)]
