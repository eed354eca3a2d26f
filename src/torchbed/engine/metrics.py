"""What a step returned, its weighted means, and metric objects across ranks."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.containers import detached, map_leaves, on_host
from torchbed.engine.contracts import Stateful, StepOutput
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError

_RESERVED = {"weight", "preds", "target", "outputs", "hidden"}


@dataclass(slots=True)
class Outcome:
    """One batch's values, still on the device until `read`."""

    values: dict[str, Any]
    weight: Any
    loss: Any = 0.0
    has_own_weight: bool = False
    outputs: Any = None
    hidden: Any = None

    def read(self) -> "Outcome":
        values = {name: float(value) for name, value in self.values.items()}
        outputs = None if self.outputs is None else on_host(self.outputs)
        return Outcome(values, float(self.weight), float(self.loss), outputs=outputs)


def read_output(output: StepOutput, size: int, objective: str | None = None) -> Outcome:
    loss_name = "loss" if objective is None else f"{objective}_loss"
    if isinstance(output, Tensor):
        loss = _scalar("loss", output)
        return Outcome({loss_name: loss}, size, loss)
    if not isinstance(output, Mapping):
        raise UsageError(f"A step must return a loss or a dict, not {type(output).__name__}.")
    values = {
        loss_name if name == "loss" else name: _scalar(name, value)
        for name, value in output.items()
        if name not in _RESERVED
    }
    outcome = Outcome(values, size, values.get(loss_name, 0.0), hidden=output.get("hidden"))
    if "weight" in output:
        weight = _scalar("weight", output["weight"])
        if isinstance(weight, Tensor):
            weight = weight.to(torch.float32 if weight.is_mps else torch.float64)
        outcome.weight, outcome.has_own_weight = weight, True
    if "outputs" in output:
        outcome.outputs = detached(output["outputs"])
    return outcome


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        # A CUDA graph reuses its outputs' memory, and a parameter's view would move on.
        is_fresh = value.is_cpu and value.grad_fn is not None and value._base is None
        return value.detach() if is_fresh else value.detach().clone()
    if not isinstance(value, Tensor | str) and hasattr(value, "__float__"):
        return value
    raise UsageError(
        f"The step returned `{name}`, which is not one number. Return its mean, "
        "or put it under `outputs`."
    )


class Means(Stateful):
    """Weighted sums in 64 bits, and the outputs that the task wants to reduce itself."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}
        self.outputs: list[Any] = []

    def add(self, outcomes: Iterable[Outcome]) -> "Means":
        for outcome in outcomes:
            if outcome.outputs is not None:
                self.outputs.append(outcome.outputs)
            for name, value in outcome.values.items() if outcome.weight else ():
                total, weight = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = (total + value * outcome.weight, weight + outcome.weight)
        return self

    def result(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items()}

    def clear(self) -> None:
        self.sums, self.outputs = {}, []

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "outputs": self.outputs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.outputs = state["sums"], state["outputs"]


class MetricObjects:
    """Fresh copies of a task's torchmetrics objects, exact over all ranks' samples."""

    def __init__(self, metrics: Mapping[str, Any], runtime: Runtime) -> None:
        self.runtime = runtime
        self.metrics = {name: copy.deepcopy(m).to(runtime.device) for name, m in metrics.items()}

    def update(self, output: StepOutput) -> None:
        if self.metrics and not (isinstance(output, Mapping) and "preds" in output):
            raise UsageError("With model.metrics, the step must return `preds` and `target`.")
        for metric in self.metrics.values():
            metric.update(output["preds"], output["target"])  # type: ignore[index]

    def compute(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, metric in self.metrics.items():
            for part in metric.modules() if self.runtime.world_size > 1 else ():
                if hasattr(part, "metric_state") and hasattr(part, "_reductions"):
                    self._merge(part)
            results.update(_flatten(name, metric.compute()))
        return results

    def _merge(self, metric: Any) -> None:
        """torchmetrics' own synchronisation fails when a rank had no batch."""
        own = on_host(metric.metric_state) if metric.update_called else None
        states = [state for state in self.runtime.gather(own) if state]
        metric.sync_on_compute = metric._to_sync = False
        metric._update_count = max(metric._update_count, 1)
        for name, reduce in metric._reductions.items() if states else ():
            values = [map_leaves(self._to_device, state[name]) for state in states]
            if isinstance(values[0], list):
                setattr(metric, name, [item for value in values for item in value])
            else:
                stacked = torch.stack(values)
                setattr(metric, name, reduce(stacked) if reduce else stacked)

    def _to_device(self, leaf: Any) -> Any:
        return leaf.to(self.runtime.device) if isinstance(leaf, Tensor) else leaf


def _flatten(name: str, value: Any) -> dict[str, float]:
    """A dict or a vector, such as one score per class, as one scalar per entry."""
    if isinstance(value, Mapping):
        entries = value.items()
    elif isinstance(value, list | tuple) or math.prod(getattr(value, "shape", ())) > 1:
        entries = dict(enumerate(value)).items()
    else:
        return {name: float(value)}
    return {k: v for key, inner in entries for k, v in _flatten(f"{name}_{key}", inner).items()}
