"""Weighted means, and torchmetrics objects that are exact over all ranks."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.containers import map_leaves, on_host
from torchbed.engine.contracts import Stateful, StepOutput
from torchbed.engine.runtime import NO_CONTEXT, Runtime
from torchbed.engine.step_output import PerDevice, StepResult
from torchbed.utils.errors import UsageError


def of_stage(stage: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics of "train" or "val", less those of single steps."""
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(f"{stage}/") and not (stage == "train" and name.endswith("_step"))
    }


class Means(Stateful):
    """Weighted sums in 64 bits, and the outputs that the task wants to reduce itself."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float | None]] = {}  # a `Sum` has no weight
        self.outputs: list[Any] = []

    def add(self, results: Iterable[StepResult]) -> "Means":
        for result in results:
            if isinstance(result.outputs, PerDevice):
                self.outputs += result.outputs
            elif result.outputs is not None:
                self.outputs.append(result.outputs)
            for name, (value, weight) in result.values.items():
                total, so_far = self.sums.get(name, (0.0, None if weight is None else 0.0))
                if weight is None and so_far is None:
                    self.sums[name] = total + value, None
                elif weight is None or so_far is None:
                    raise UsageError(f"`{name}` is a Sum in some batches only. Choose one form.")
                else:  # a mean of nothing may be NaN
                    self.sums[name] = (total + value * weight if weight else total), so_far + weight
        return self

    def result(self) -> dict[str, float]:
        """A mean whose weights are all 0 is NaN."""
        return {
            name: total if weight is None else total / weight if weight else math.nan
            for name, (total, weight) in self.sums.items()
        }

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
        self.higher_is_better: dict[str, bool] = {}  # for those results whose object says it
        self._had_batch = False

    def update(self, output: StepOutput) -> None:
        for metric in self.metrics.values():
            if not (isinstance(output, Mapping) and "preds" in output):
                raise UsageError("With model.metrics, the step must return `preds` and `target`.")
            if isinstance(output["target"], Tensor) and not output["target"].numel():
                return  # torchmetrics can't take a batch whose labels were all ignored
            metric.update(output["preds"], output["target"])
        self._had_batch = True

    def compute(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for name, metric in self.metrics.items():
            if self.runtime.world_size > 1:
                for module in metric.modules():
                    if hasattr(module, "metric_state") and hasattr(module, "add_state"):
                        self._merge_ranks(module)
            # A rank without a batch would warn of that, although it has the others' states.
            with NO_CONTEXT if self._had_batch else warnings.catch_warnings(action="ignore"):
                computed = _flatten(name, metric.compute())
            results |= computed
            # A collection's results are named after its members.
            members = metric.items() if hasattr(metric, "items") else ()
            for key, owner in [(name, metric), *((f"{name}_{k}", x) for k, x in members)]:
                if (is_higher := getattr(owner, "higher_is_better", None)) is not None:
                    own = [each for each in computed if f"{each}_".startswith(f"{key}_")]
                    self.higher_is_better |= dict.fromkeys(own, is_higher)
        return results

    def _merge_ranks(self, metric: Any) -> None:
        """The metric's `sync` fails if a rank had no batch, and `merge_state` for many kinds."""
        own = on_host(metric.metric_state) if metric.update_called else None
        states = [state for state in self.runtime.all_gather_object(own) if state]
        metric.distributed_available_fn = lambda: False  # so that `compute` doesn't sync again
        if not states:
            return
        for name, reduce in metric._reductions.items():  # nothing public names the reductions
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
    flat: dict[str, float] = {}
    for key, inner in entries:
        flat |= _flatten(f"{name}_{key}", inner)
    return flat
