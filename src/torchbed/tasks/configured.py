import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from torchbed.engine import Fixed, Optimization, Role, Task, UsageError
from torchbed.engine.modules import matching
from torchbed.utils.calls import build
from torchbed.utils.hints import Amount, check_value
from torchbed.utils.nested import flatten
from torchbed.utils.roles import DECIDES_SCORES

log = logging.getLogger(__name__)

Net = nn.Module | Callable[..., nn.Module]

FROM_THE_DATA = ("input_shape", "num_classes", "vocabulary_size")
MAKES_GROUPS = Fixed("the optimizer's parameter groups rest on it")


class ConfiguredTask(Task):
    """A task that takes its optimizer, scheduler and metrics from the config."""

    def __init__(
        self,
        optimizer: Callable[..., Optimizer] = partial(Adam, fused=True),  # noqa: B008
        scheduler: Callable[..., Any] | None = None,
        scheduler_interval: Literal["auto", "step", "epoch"] = "auto",
        scheduler_monitor: Annotated[str | None, DECIDES_SCORES] = None,
        decay_norms_and_biases: bool = True,
        metrics: Annotated[Mapping[str, Any] | None, Role.SCORING] = None,
        lr_scale: Annotated[Mapping[str, Any] | None, MAKES_GROUPS] = None,
    ) -> None:
        super().__init__()
        self.make_optimizer, self.make_scheduler = optimizer, scheduler
        self.scheduler_interval, self.scheduler_monitor = scheduler_interval, scheduler_monitor
        self.decay_norms_and_biases = decay_norms_and_biases
        self.metrics = dict(metrics or {})
        if not isinstance(lr_scale, Mapping | None):
            raise UsageError("model.lr_scale maps patterns to factors: {net.body: 0.1}")
        self.scale_by_pattern = flatten(lr_scale or {})  # the command line nests at each dot
        for pattern, scale in self.scale_by_pattern.items():
            check_value(f"model.lr_scale.{pattern}", scale, Amount)

    def data_needs(self) -> dict[str, Any]:
        return needs_of_metrics(self.metrics)

    def setup(self) -> None:
        self.metrics = {
            name: self.make(f"metrics.{name}", metric)
            for name, metric in self.metrics.items()
            if metric is not None
        }

    def make(self, key: str, part: Net, **offered: Any) -> nn.Module:
        """A module as it is, or from its factory, which is offered what the data decides."""
        if isinstance(part, nn.Module):
            return part
        if not callable(part):
            raise UsageError(
                f"model.{key} is a {type(part).__name__}. Derive it from nn.Module, or for a "
                "metric from torchmetrics.Metric."
            )
        sizes = {name: self.spec.get(name) for name in FROM_THE_DATA}
        return build(f"model.{key}", part, **(sizes | offered))

    def configure_optimizers(self) -> Optimization | list[Optimization]:
        return self.optimize(self.parameters())

    def optimize(
        self, parameters: Iterable[Any], objective: str | None = None, every: int = 1
    ) -> Optimization:
        """Takes parameters, or groups as torch's optimizers do. A group may have an `lr_scale`."""
        given = list(parameters)
        has_groups = any(isinstance(each, Mapping) for each in given)
        groups: list[dict[str, Any]]
        groups = [_listed(each) for each in given] if has_groups else [{"params": given}]
        exempts = not self.decay_norms_and_biases
        if splits := exempts and "weight_decay" in getattr(self.make_optimizer, "keywords", {}):
            undecayed = self._undecayed()
            groups = [part for group in groups for part in _by_decay(group, undecayed)]
        if scale_of := self._scales():
            groups = [part for group in groups for part in _by_scale(group, scale_of)]
        scales = [group.pop("lr_scale", 1) for group in groups]
        is_plain = len(groups) == 1 and not has_groups
        optimizer = build("model.optimizer", self.make_optimizer, given if is_plain else groups)
        if exempts and not splits and getattr(optimizer, "defaults", {}).get("weight_decay"):
            log.warning("model.decay_norms_and_biases=false needs a model.optimizer.weight_decay.")
        return Optimization(
            optimizer,
            self.make_scheduler,
            self.scheduler_interval,
            self.scheduler_monitor,
            objective,
            every,
            lr_scales=scales if any(scale != 1 for scale in scales) else None,
        )

    def check_optimizers(self, optimizations: Sequence[Optimization]) -> None:
        is_asked = any(scale != 1 for scale in self.scale_by_pattern.values())
        if is_asked and not any(each.lr_scales for each in optimizations):
            raise UsageError(
                "model.lr_scale reaches no optimizer. Build them with self.optimize(...), and "
                "name parts that they train."
            )

    def _undecayed(self) -> set[nn.Parameter]:
        """Norms and biases, and what a module lists in a method `undecayed_parameters`."""
        found = {parameter for parameter in self.parameters() if parameter.ndim <= 1}
        if not self.spec.get("decays_all_matrices"):  # `migrate.py` sets this.
            for module in self.modules():
                found.update(getattr(module, "undecayed_parameters", list)())
        return found

    def _scales(self) -> dict[nn.Parameter, float]:
        """Where several patterns match a parameter, the longest counts."""
        named, scales = dict(self.named_parameters(remove_duplicate=False)), {}
        for pattern in sorted(self.scale_by_pattern, key=lambda text: (len(text), text)):
            for name in matching(self, pattern, list(named)):
                scales[named[name]] = self.scale_by_pattern[pattern]
        return scales


def needs_of(net: Any) -> dict[str, Any]:
    """What a network's class asks of the data, by a static `data_needs` with its own arguments."""
    ask = getattr(getattr(net, "func", None), "data_needs", None)
    return dict(ask(**net.keywords)) if ask else {}


def needs_of_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name, metric in metrics.items() if _needs_every_class(metric)]
    return {"every_class": f"model.metrics.{names[0]}"} if names else {}


def _needs_every_class(metric: Any) -> bool:
    """Whether it ranks one class against the rest, or gives each class a score of its own."""
    kind = getattr(metric, "func", type(metric))
    name, options = getattr(kind, "__name__", ""), getattr(metric, "keywords", {})
    # torchmetrics' multiclass metrics average over the classes, unless they are told otherwise.
    usual = "macro" if re.match("Multiclass(Acc|F|Jaccard|Precision|Recall|Spec)", name) else ""
    average = options.get("average", getattr(metric, "average", usual))
    is_ranking = re.search("AUROC|AveragePrecision", name) and average != "micro"
    return bool(is_ranking) or average in ("macro", "none", None)


def _listed(group: Mapping[str, Any]) -> dict[str, Any]:
    parameters = group["params"]
    return {**group, "params": [parameters] if isinstance(parameters, Tensor) else [*parameters]}


def _by_decay(group: dict[str, Any], undecayed: set[nn.Parameter]) -> list[dict[str, Any]]:
    return [
        {**group, "params": [p for p in group["params"] if p not in undecayed]},
        {**group, "params": [p for p in group["params"] if p in undecayed], "weight_decay": 0.0},
    ]


def _by_scale(group: dict[str, Any], scale_of: dict[nn.Parameter, float]) -> list[dict[str, Any]]:
    parts: dict[float, list[nn.Parameter]] = {}
    for parameter in group["params"]:
        parts.setdefault(scale_of.get(parameter, 1), []).append(parameter)
    own = group.get("lr_scale", 1)
    return [{**group, "params": part, "lr_scale": own * scale} for scale, part in parts.items()]
