"""Watches one training: its batches, gradients, weights and metrics, and what it draws."""

import signal
import zlib
from collections.abc import Callable
from fnmatch import fnmatch
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm  # BatchNorm has no public base class.

from torchbed.engine import Callback, Context, Data, Logger, Task, rng
from torchbed.engine.containers import attribute_tensors, leaves
from torchbed.engine.modules import is_plain
from torchbed.engine.optim import parameters_of
from torchbed.engine.shards import whole
from torchbed.engine.states import outline, pack_numpy
from torchbed.extras.check.attributes import numbers_in
from torchbed.extras.check.evidence import Evidence, Kind, Place, Reason, Summary
from torchbed.extras.check.variant import Variant
from torchbed.utils import signals

KEPT_VALUES = 1000  # of each tensor
TIMINGS = ("speed/*", "memory/*")  # The `throughput` callback logs these.


class Probe(Callback, Logger):
    """It is the run's last callback and its only logger."""

    def __init__(self, task: Task, data: Data, variant: Variant) -> None:
        self.evidence, self.task, self.variant = Evidence(), task, variant
        self.ignored = (*TIMINGS, *variant.ignored)
        self._context: Context | None = None
        self._is_evaluating = False
        self._randomness: Any = None  # the generators' states when the training began
        self._watch_task()
        self._watch_data(data)

    def on_fit_start(self, context: Context) -> None:
        self._context = context
        context.request_stop()  # The run ends once `min_epochs` are done.
        if not context.parent:
            self._note_weights(context)

    def on_epoch_start(self, context: Context) -> None:
        self._randomness = self._randomness or self._generators()

    def on_gradients(self, context: Context) -> None:
        for name, parameter in self.task.named_parameters():
            if parameter.grad is not None:
                self._note(context.progress.step, "gradient", name, parameter.grad)

    def on_step_end(self, context: Context) -> None:
        self._note_weights(context)
        self._note_reasons(context)
        self.evidence.epochs[context.progress.step] = context.progress.epoch
        if context.progress.step == self.variant.stop_at:
            signals.note(signal.SIGTERM)

    def on_fit_end(self, context: Context) -> None:
        context.best_path = None  # The final weights are scored, which `last.ckpt` holds.
        owners = [*self.task.modules(), context.data, *context.callbacks.values()]
        self.evidence.attributes = self.without_ignored(numbers_in([*owners, *context.optimizers]))

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        for name, value in self.without_ignored(scalars).items():
            self._note(step, "metric", name, torch.tensor(value, dtype=torch.float64))

    def without_ignored(self, metrics: dict[str, float]) -> dict[str, float]:
        return {n: x for n, x in metrics.items() if not any(fnmatch(n, p) for p in self.ignored)}

    def _note(self, step: int, kind: Kind, name: str, value: Any) -> None:
        self.evidence.seen[Place(step, kind, name)] = summarise(value)

    def _note_weights(self, context: Context) -> None:
        trained = {id(each) for each in parameters_of(context.optimizers) if each.requires_grad}
        for name, value in self.task.state_dict(keep_vars=True).items():
            kind: Kind = "frozen" if isinstance(value, torch.nn.Parameter) else "buffer"
            self._note(
                context.progress.step, "weight" if id(value) in trained else kind, name, value
            )

    def _note_reasons(self, context: Context) -> None:
        training = [part for part in self.task.modules() if part.training]
        norms = [part for part in training if isinstance(part, _BatchNorm)]
        hooks = [hook for part in training for hook in part._forward_pre_hooks.values()]
        found = {
            Reason.RANDOM_TRAINING: self._randomness not in (None, self._generators()),
            Reason.BATCH_NORM: bool(norms),
            Reason.SPECTRAL_NORM: any("SpectralNorm" in type(x).__name__ for x in training + hooks),
            Reason.SIXTEEN_BITS: any(x.element_size() < 4 for x in self.task.parameters()),
            Reason.PLATEAU: any(hasattr(each, "patience") for each in context.schedulers),
        }
        self.evidence.reasons |= {reason for reason, is_found in found.items() if is_found}
        is_lbfgs = [isinstance(each, torch.optim.LBFGS) for each in context.optimizers]
        self.evidence.has_line_search = any(is_lbfgs)

    def _watch_task(self) -> None:
        task, reasons = self.task, self.evidence.reasons
        training_step, all_gather = task.training_step, task.all_gather

        @wraps(training_step)
        def train(batch: Any, *args: Any, **kwargs: Any) -> Any:
            if self._context and torch.is_grad_enabled() and not self._is_evaluating:
                place = Place(self._context.progress.step, "batch", "")
                earlier = self.evidence.seen.get(place)  # An update may have several batches.
                self._note(*place, [earlier.checksum if earlier else 0, batch])
            return training_step(batch, *args, **kwargs)

        def gather(tensor: Tensor) -> Tensor:
            is_evaluating = self._is_evaluating
            reasons.add(Reason.COUPLED_EVALUATION if is_evaluating else Reason.COUPLED_TRAINING)
            return all_gather(tensor)

        def watch_evaluation(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
            watched = self._watch_draws(step, Reason.RANDOM_EVALUATION)

            @wraps(step)
            def evaluate(batch: Any) -> Any:
                was_evaluating, self._is_evaluating = self._is_evaluating, True
                try:
                    return watched(batch)
                finally:
                    self._is_evaluating = was_evaluating

            return evaluate

        vars(task).update(
            training_step=train,
            validation_step=watch_evaluation(task.validation_step),
            test_step=watch_evaluation(task.test_step),
            all_gather=gather,
        )

    def _watch_data(self, data: Data) -> None:
        setup = data.setup

        def set_up_and_watch(trained_on: Any) -> Any:
            spec = setup(trained_on)
            self.evidence.has_workers = data.num_workers > 0
            if self.variant.keeps_workers:
                return spec
            data.num_workers = 0  # They would hide the collate function's draws.
            for name in ("collate_fn", "train_collate_fn"):
                if collate := getattr(data, name):
                    setattr(data, name, self._watch_draws(collate, Reason.RANDOM_COLLATE))
            return spec

        vars(data)["setup"] = set_up_and_watch

    def _watch_draws(self, function: Callable[[Any], Any], reason: Reason) -> Callable[[Any], Any]:
        def watched(argument: Any) -> Any:
            before = self._generators()
            result = function(argument)
            if self._generators() != before:
                self.evidence.reasons.add(reason)
            return result

        return watched

    def _generators(self) -> Any:
        return outline(rng.get_state(next(self.task.parameters(), torch.empty(0)).device))


def summarise(value: Any) -> Summary:
    """Takes a tensor, or any tree of values, of which it keeps only the checksum."""
    if not isinstance(value, Tensor):
        return Summary(_checksum(value), np.zeros(0))
    tensor = whole(value.detach())
    if not is_plain(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().contiguous()
    numbers = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).cpu()
    some = numbers.flatten()[:: numbers.numel() // KEPT_VALUES + 1].double()
    return Summary(_checksum(tensor), some.nan_to_num(0, 0, 0).numpy().copy())


def _checksum(tree: Any) -> int:
    """It looks into an object such as a graph, and leaves out text that may hold an address."""
    found = []
    for leaf in leaves(pack_numpy(tree)):
        if isinstance(leaf, Tensor | str | bytes | int | float | list | tuple):
            found.append(leaf)
        else:
            found += attribute_tensors(leaf)
    dense = [x.contiguous() if isinstance(x, Tensor) and 0 in _strides(x) else x for x in found]
    return zlib.crc32(ascii(outline(dense)).encode())


def _strides(tensor: Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout == torch.strided and not tensor.is_nested else ()
