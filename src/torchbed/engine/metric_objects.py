"""torchmetrics objects, with scores that are exact over all ranks' samples."""

import copy
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.containers import map_leaves, on_host
from torchbed.engine.runtime import Runtime
from torchbed.engine.task import Mean, StepOutput, Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some

Scores = tuple[dict[str, float], dict[str, bool]]  # the values, and whether higher is better
States = dict[str, Any]  # one rank's state of each metric that it has updated
CALLS = "trainer_calls"  # An attribute of each metric: what it has returned in the present step.


class ConfiguredMetrics:
    """Fresh copies of the objects in `task.metrics`, which get a step's `preds` and `target`."""

    def __init__(self, metrics: Any, runtime: Runtime) -> None:
        self.runtime, self.is_optional = runtime, isinstance(metrics, nn.Module)
        pairs = metrics.items() if hasattr(metrics, "items") else ()
        self.metrics = {name: copy.deepcopy(each).to(runtime.device) for name, each in pairs}

    def update(self, output: StepOutput) -> None:
        given = output if isinstance(output, Mapping) else {}
        missing = [key for key in ("preds", "target") if key not in given]
        if self.is_optional and len(missing) == 2:
            return
        for metric in self.metrics.values():
            if missing:
                raise UsageError(
                    "With model.metrics, the step must return `preds` and `target`. It lacks "
                    f"`{'` and `'.join(missing)}`."
                )
            # torchmetrics can't take a batch whose labels were all ignored.
            if not isinstance(given["target"], Tensor) or given["target"].numel():
                metric.update(given["preds"], given["target"])

    def compute(self) -> Scores:
        updated = {
            name: metric
            for name, metric in self.metrics.items()
            if _combine_ranks(_metrics_in(metric), self.runtime) or not self.is_optional
        }
        return _scores(updated)


class TaskMetrics:
    """The objects that a task keeps as attributes and updates itself, as in Lightning.

    A step may return one, or what it has just returned for the batch. Its score then takes the
    place of that name's mean.
    """

    def __init__(self, task: Task, runtime: Runtime, cleanup: ExitStack) -> None:
        self.runtime = runtime
        self.objects = _kept_by(task)  # by their names in the task
        for metric in self.objects.values():
            cleanup.enter_context(metric.register_forward_hook(_note_call))
        self.reset()

    def reset(self) -> None:
        self.reported: dict[str, str] = {}  # for each of the steps' names, that of its object
        # For each object that a step has read, the averaged entries that may derive from it.
        self.suspects: dict[str, list[str]] = {}
        self.inherited: list[States] = []  # of other ranks, if the run resumed on another number
        for metric in self.objects.values():
            metric.reset()
            vars(metric)[CALLS] = []

    def take_from(self, output: Mapping[str, Any], loss_name: str) -> dict[str, Any]:
        """Notes which entries stand for an object, and leaves out those that are no number."""
        rest, averaged = dict(output), {}
        for key, entry in output.items():
            value = entry.value if isinstance(entry, Mean) else entry
            if key in ("weight", "preds", "target", "outputs", "hidden"):
                continue
            if name := self._source_of(value):
                self.reported[loss_name if key == "loss" else key] = name
                if not (isinstance(value, Tensor) and value.numel() == 1):
                    del rest[key]
            elif key != "loss":
                averaged[key] = value
        has_float = any(type(value) is float for value in averaged.values())
        for name, metric in self._single().items() if averaged else ():
            # A differentiable one may be part of the loss, but not after `.item()`.
            is_called = vars(metric)[CALLS] and (has_float or not metric.is_differentiable)
            if is_called or metric._computed is not None:
                self.suspects[name] = list(averaged)
        for metric in self.objects.values():
            vars(metric).update({CALLS: [], "_computed": None})
        return rest

    def refuse_averaged_values(self) -> None:
        """After a stage: if only the steps have read an object, its score was never reported."""
        for name, keys in self.suspects.items():
            metric = self.objects[name]
            if metric.update_called and metric.compute_with_cache and metric._computed is None:
                raise UsageError(
                    f"A step takes a value from self.{name}, and doesn't return it as it is. Its "
                    f"entries {list_some(keys)} are averaged over batches, which gives no exact "
                    "score. Return the object itself, or call its compute() in reduce_epoch."
                )

    def compute(self) -> Scores:
        """Gives each object all ranks' state, and scores those that the steps have returned."""
        if not self.objects:
            return {}, {}
        _combine_ranks(self._single(), self.runtime, self.inherited)
        reported = {
            k: x for own in self.runtime.all_gather_object(self.reported) for k, x in own.items()
        }
        return _scores({key: self.objects[name] for key, name in reported.items()})

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Whatever the block does to the objects is undone."""
        reported, suspects, inherited = dict(self.reported), dict(self.suspects), self.inherited
        before = [
            (vars(metric), {name: _copy_of_state(x) for name, x in vars(metric).items()})
            for metric in self.objects.values()
        ]
        try:
            yield
        finally:
            self.reported, self.suspects, self.inherited = reported, suspects, inherited
            for attributes, saved in before:
                attributes.update(saved)

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the training epoch so far."""
        return {"reported": self.reported, "states": [_states_of(self._single()), *self.inherited]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_ranks([state])
        _set_states(self._single(), [self.inherited.pop(0)])

    def load_ranks(self, saved: list[dict[str, Any]]) -> None:
        """Takes over these ranks' states, when a run resumes on another number of ranks."""
        self.reported = {
            key: name
            for own in saved
            for key, name in own["reported"].items()
            if name in self.objects
        }
        self.inherited = [states for own in saved for states in own["states"]]

    def _source_of(self, value: Any) -> str | None:
        """The name of the object that is this value, or has just returned it."""
        for name, metric in self.objects.items():
            calls = vars(metric)[CALLS]
            if value is metric or any(_is_same(value, each) for each in calls):
                if value is not metric and len(calls) > 1:
                    raise UsageError(
                        f"One step calls {name} several times, so its score would mix them. "
                        "Give each use an object of its own."
                    )
                return name
        return None

    def _single(self) -> dict[str, Any]:
        return {name: each for name, each in self.objects.items() if hasattr(each, "add_state")}


def _kept_by(task: Task) -> dict[str, Any]:
    """The metrics and collections among the task's submodules, and in its plain dicts and lists."""
    found = _metrics_in(task, with_collections=True)
    for attribute, value in vars(task).items():
        if type(value) in (dict, list, tuple) and attribute not in ("metrics", "_modules"):
            for key, each in value.items() if type(value) is dict else enumerate(value):
                inner = _metrics_in(each, True) if isinstance(each, nn.Module) else {}
                new = {name: x for name, x in inner.items() if not _is_among(x, found)}
                found |= {f"{attribute}.{key}.{name}".strip("."): x for name, x in new.items()}
    return found


def _is_among(metric: Any, metrics: Mapping[str, Any]) -> bool:
    return any(metric is each for each in metrics.values())  # `==` would build a new metric.


def _metrics_in(module: nn.Module, with_collections: bool = False) -> dict[str, Any]:
    if not (library := sys.modules.get("torchmetrics")):  # Importing it takes seconds.
        return {}
    kinds = (library.Metric, library.MetricCollection) if with_collections else library.Metric
    return {name: part for name, part in module.named_modules() if isinstance(part, kinds)}


def _note_call(metric: nn.Module, inputs: Any, value: Any) -> None:
    vars(metric)[CALLS].append(value)


def _is_same(value: Any, other: Any) -> bool:
    """A detached tensor is the same as its source."""
    if isinstance(value, Tensor) and isinstance(other, Tensor):
        return value.data_ptr() == other.data_ptr() and value.shape == other.shape
    return value is other


def _copy_of_state(value: Any) -> Any:
    """torchmetrics changes its tensors and lists in place."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if type(value) is list else value


def _states_of(metrics: Mapping[str, Any]) -> States:
    return {
        name: (on_host(metric.metric_state), metric.update_count)
        for name, metric in metrics.items()
        if metric.update_called
    }


def _combine_ranks(
    metrics: Mapping[str, Any], runtime: Runtime, inherited: Sequence[States] = ()
) -> bool:
    """Gives each metric all ranks' state, and says whether any has been updated.

    Its own `sync` fails if a rank had no batch, and `merge_state` fails for many kinds.
    """
    if runtime.world_size > 1 or inherited:
        ranks = runtime.all_gather_object([_states_of(metrics), *inherited])
        _set_states(metrics, [states for own in ranks for states in own])
        for metric in metrics.values():
            metric.distributed_available_fn = bool  # It returns False, so `compute` doesn't sync.
    return any(metric.update_called for metric in metrics.values())


def _set_states(metrics: Mapping[str, Any], parts: list[States]) -> None:
    """torchmetrics has no public name for its reductions, its count and its cached score."""
    for name, metric in metrics.items():
        if not (found := [states[name] for states in parts if name in states]):
            continue
        metric._update_count, metric._computed = sum(count for _, count in found), None
        for key, reduce in metric._reductions.items():
            own = [state[key] for state, _ in found]
            values = map_leaves(partial(_moved, device=metric.device), own)
            if isinstance(values[0], list):
                setattr(metric, key, [item for value in values for item in value])
            elif len(values) == 1:
                setattr(metric, key, values[0].clone())
            else:
                setattr(metric, key, reduce(torch.stack(values)) if reduce else torch.stack(values))


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value


def _scores(metrics: Mapping[str, Any]) -> Scores:
    scores: dict[str, float] = {}
    higher_is_better: dict[str, bool] = {}
    for name, metric in metrics.items():
        with warnings.catch_warnings():  # A wrapper's state is in its parts, which may be merged.
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            scores |= (computed := _flatten(name, metric.compute()))
        members = metric.items() if hasattr(metric, "items") else ()  # A collection has several.
        for key, owner in [(name, metric), *((f"{name}_{k}", x) for k, x in members)]:
            if (is_higher := getattr(owner, "higher_is_better", None)) is not None:
                own = [each for each in computed if f"{each}_".startswith(f"{key}_")]
                higher_is_better |= dict.fromkeys(own, is_higher)
    return scores, higher_is_better


def _flatten(name: str, value: Any) -> dict[str, float]:
    """A dict or a vector, such as one score per class, as one scalar per entry."""
    if isinstance(value, Mapping):
        entries = value.items()
    elif isinstance(value, list | tuple) or math.prod(getattr(value, "shape", ())) > 1:
        entries = dict(enumerate(value)).items()
    else:
        return {name: float(value)}
    return {k: x for key, inner in entries for k, x in _flatten(f"{name}_{key}", inner).items()}
