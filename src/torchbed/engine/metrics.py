"""From what the steps return to means that are exact over all batches and ranks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchbed.engine import devices
from torchbed.engine.batches import MicroBatch
from torchbed.engine.callback import Stateful
from torchbed.engine.containers import detached, on_host
from torchbed.engine.loggable import loggables_of
from torchbed.engine.metric_objects import TaskMetrics
from torchbed.engine.progress import Progress
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Mean, StepOutput, Sum
from torchbed.utils.errors import Diverged, UsageError

RESERVED = {"weight", "preds", "target", "outputs", "hidden"}  # These keys are no metrics.
# `isinstance` is faster with these than with a union, which each call would build anew.
_MAPPINGS, _WRAPPERS, _LOSSES = (dict, Mapping), (Mean, Sum), (Tensor, Mean, Sum)


class SeveralOutputs(list[Any]):
    """A strategy that divides a batch returns this as `outputs`, with an entry for each part."""


@dataclass(slots=True)
class StepResult:
    """One batch's values, detached. Those on a device stay there until `on_host`."""

    values: dict[str, tuple[Any, Any]]  # each with its weight, which is None for a `Sum`
    loss: Any = 0.0
    weight: Any = 0  # the loss's
    outputs: Any = None
    is_on_host: bool = False

    def on_host(self) -> "StepResult":
        if self.is_on_host:
            return self
        loss = float(self.loss)
        values = {
            name: (loss if value is self.loss else float(value), _float_or_none(weight))
            for name, (value, weight) in self.values.items()
        }
        return StepResult(values, loss, _float_or_none(self.weight), on_host(self.outputs), True)


def loss_of(output: StepOutput) -> Tensor:
    """The loss to call `backward` on."""
    loss: Any = output
    if not isinstance(loss, Tensor):
        loss = loss.get("loss") if isinstance(loss, _MAPPINGS) else loss
        loss = loss.value if isinstance(loss, _WRAPPERS) else loss
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise UsageError(
            "training_step must return a loss with a gradient, or a dict with one as `loss`. "
            "Is it detached, or is every parameter frozen? The trainer calls backward and step."
        )
    return loss


def read_output(
    output: Any, micro_batch: MicroBatch, task_metrics: TaskMetrics, objective: str | None = None
) -> StepResult:
    """Gives each value that a step has returned its weight: its own, the step's, or the size."""
    loss_name = "loss" if objective is None else f"{objective}_loss"
    if type(output) is Tensor and (size := micro_batch.size) and not task_metrics.objects:
        loss = _scalar("loss", output)  # This is the usual case, at a third of the cost.
        return StepResult({loss_name: (loss, size)}, loss, size, None, type(loss) is float)
    if output is None:
        output = {}
    elif isinstance(output, _LOSSES):
        output = {"loss": output}
    elif not isinstance(output, _MAPPINGS):
        raise UsageError(f"A step must return a loss or a dict, not {type(output).__name__}.")
    if task_metrics.objects:
        output = task_metrics.take_from(output, loss_name)
    shared = _weight("weight", output["weight"]) if "weight" in output else micro_batch.size
    values, is_on_host = {}, "outputs" not in output
    for name, value in output.items():
        if name in RESERVED:
            continue
        if type(value) is Mean:
            weight, value = _weight(f"{name}'s weight", value.weight), value.value
        elif type(value) is Sum:
            weight, value = None, value.value
        elif (weight := shared) is None:
            raise UsageError(
                "Can't tell how many samples a batch holds, which the means are weighted by. Give "
                'the task a method batch_size(batch), or return {"loss": loss, "weight": samples}.'
            )
        value = _scalar(name, value)
        values[loss_name if name == "loss" else name] = value, weight
        is_on_host = is_on_host and type(value) is float and type(weight) is int
    loss, weight = values.get(loss_name, (0.0, 0))
    outputs = detached(output["outputs"]) if "outputs" in output else None
    return StepResult(values, loss, weight, outputs, is_on_host)


class Means(Stateful):
    """Weighted sums in 64 bits, and the outputs that the task wants to reduce itself."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float | None]] = {}  # A `Sum` has no weight.
        self.outputs: list[Any] = []

    def add(self, results: Iterable[StepResult]) -> Self:
        for result in results:
            if (outputs := result.outputs) is not None:
                self.outputs += outputs if isinstance(outputs, SeveralOutputs) else [outputs]
            for name, (value, weight) in result.values.items():
                total, so_far = self.sums.get(name) or (0.0, None if weight is None else 0.0)
                if weight is None and so_far is None:
                    self.sums[name] = total + value, None
                elif weight is None or so_far is None:
                    raise UsageError(f"`{name}` is a Sum in some batches only. Choose one form.")
                else:  # A value whose weight is 0 may be NaN.
                    self.sums[name] = (total + value * weight if weight else total), so_far + weight
        return self

    def result(self) -> dict[str, float]:
        """A mean whose weights are all 0 is NaN."""
        return {
            name: total if weight is None else total / weight if weight else math.nan
            for name, (total, weight) in self.sums.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "outputs": self.outputs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.outputs = state["sums"], state["outputs"]


class TrainingMetrics:
    """The training epoch's means. Results stay on the device until `flush` reads them."""

    def __init__(self, strategy: Strategy, progress: Progress) -> None:
        self.strategy, self.progress = strategy, progress
        self.means = Means()
        # For each update: its number, this rank's samples, and its results.
        self._pending: list[tuple[int, int, list[StepResult]]] = []

    def add(self, results: list[StepResult], samples: int) -> None:
        self._pending.append((self.progress.step, samples, results))

    def flush(self) -> list[StepResult]:
        """Adds all ranks' pending results to the epoch's means, and returns the latest update's."""
        if not self._pending:
            return []
        own, self._pending, progress = self._pending, [], self.progress
        for _, _, results in own:
            results[:] = map(StepResult.on_host, results)
        # Added update by update, the sums don't depend on when this is called.
        in_order: list[StepResult] = []
        for of_ranks in zip(*self.strategy.runtime.all_gather_object(own), strict=True):
            latest, is_empty, weight = len(in_order), True, 0.0
            for step, samples, results in of_ranks:
                progress.samples += samples
                in_order += results
                for result in results:
                    if result.weight != 0:
                        if not math.isfinite(result.loss):
                            raise Diverged(f"The loss is {result.loss} at step {step}.")
                        is_empty, weight = False, weight + (result.weight or 0)
            progress.empty_steps += is_empty
            progress.loss_weight += weight
        self.means.add(in_order)
        return in_order[latest:]

    def step_values(self) -> dict[str, float]:
        means = Means().add(self.flush())
        counted = {name: x for name, x in means.result().items() if means.sums[name][1] != 0}
        return {f"train/{name}_step": value for name, value in counted.items()}

    def epoch_values(self) -> dict[str, Any]:
        self.flush()
        if not (values := self.means.result()):
            return {}  # Every batch was skipped.
        with self.strategy.task_metrics.restoring():  # Each rank keeps its own part of their state.
            values |= self.strategy.task_metrics.compute()[0]
            reduced = self.strategy.task.reduce_epoch("train", dict(values), self.means.outputs)
            self.strategy.task_metrics.refuse_averaged_values()
        return loggables_of({**values, **reduced}, "train/")

    def reset(self) -> None:
        self.means.sums, self.means.outputs = {}, []
        self.strategy.task_metrics.reset()


def of_stage(stage: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics of "train" or "val", less those of single steps."""
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(f"{stage}/") and not (stage == "train" and name.endswith("_step"))
    }


def _weight(name: str, value: Any) -> Any:
    if isinstance(value, Tensor):  # It stays a tensor, since it also scales the loss.
        exact = torch.float64 if devices.has_float64(value.device) else torch.float32
        return _copy_of(name, value).to(exact)
    if (value if type(value) is int else _scalar(name, value)) < 0:
        raise UsageError(f"The step returned {value} as `{name}`. It can't be negative.")
    return value


def _scalar(name: str, value: Any) -> Any:
    if type(value) is Tensor and value.is_cpu and value.numel() == 1:
        return value.item()  # On the CPU that waits for nothing, and costs less than a copy.
    is_number = not isinstance(value, Tensor | str) and hasattr(value, "__float__")
    return value if is_number else _copy_of(name, value)


def _copy_of(name: str, value: Any) -> Tensor:
    """The value is read later. By then a CUDA graph or an optimizer may have overwritten it."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise UsageError(
            f"The step returned `{name}`, which is not one number. Return its mean, "
            "or put it under `outputs`."
        )
    return value.detach().clone()


def _float_or_none(number: Any) -> float | None:
    return None if number is None else float(number)
