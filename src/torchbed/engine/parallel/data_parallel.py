"""`trainer=dp`: one process divides each batch among its GPUs."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.containers import map_leaves
from torchbed.engine.contracts import Mean, StepOutput, Sum, Task
from torchbed.engine.feeds.counting import count_samples
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError


class DataParallel(Strategy):
    def setup(self) -> None:
        super().setup()
        self.task.trainer_gather = _refuse_gather

    @cached_property
    def _forward(self) -> Callable[..., StepOutput]:
        return WeightedDataParallel(WeightedStep(self.task, self.runtime), self.runtime.devices)


def _refuse_gather(tensor: Tensor) -> Tensor:
    raise UsageError("Under trainer=dp, all_gather would see one GPU's rows. Use trainer=ddp.")


class WeightedStep(nn.Module):
    """One device's `training_step`, which always says how much its samples count."""

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__()
        self.task, self.runtime = task, runtime

    def forward(self, batch: Any, **kwargs: Any) -> StepOutput:
        with self.runtime.autocast():  # DataParallel's threads would fall back to float16
            output = self.task.training_step(batch, **kwargs)
        if output is None:
            return None
        values = output if isinstance(output, Mapping) else {"loss": output}
        return {"weight": count_samples(batch)[0], **values}


class WeightedDataParallel(nn.DataParallel[WeightedStep]):
    """Joins the devices' outputs by their weights, where DataParallel would stack them."""

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> tuple[Any, Any]:
        # A checkpoint holds the generators of the host and of the first device only.
        for index in device_ids[1:]:
            torch.cuda.default_generators[index].manual_seed(int(torch.randint(2**62, ())))
        parts = divide(inputs[0], [torch.device("cuda", index) for index in device_ids])
        return [(part,) for part in parts], [kwargs] * len(parts)

    def gather(self, outputs: Any, output_device: Any) -> dict[str, Any] | None:
        if not (outputs := [output for output in outputs if output is not None]):
            return None

        def stack(values: Iterable[Any]) -> Tensor:
            return torch.stack([torch.as_tensor(x).to(output_device).squeeze() for x in values])

        def mean(values: Tensor, weights: Tensor) -> Tensor:
            return (values * weights).sum() / weights.sum().clamp(min=1e-30)

        weights = stack(output["weight"] for output in outputs)
        joined: dict[str, Any] = {"weight": weights.sum()}
        for name in outputs[0].keys() - {"weight", "preds", "target"}:
            values = [output[name] for output in outputs]
            if name == "outputs":
                parts = (torch.as_tensor(value).to(output_device) for value in values)
                joined[name] = torch.cat(list(map(torch.atleast_1d, parts)))
            elif isinstance(values[0], Sum):
                joined[name] = Sum(stack(each.value for each in values).sum())
            elif isinstance(values[0], Mean):
                means, own_weights = map(stack, zip(*values, strict=True))
                joined[name] = Mean(mean(means, own_weights), own_weights.sum())
            else:
                joined[name] = mean(stack(values), weights)
        return joined


def divide(batch: Any, devices: list[torch.device]) -> list[Any]:
    """Splits the batch evenly. BatchNorm can't take a lone sample, so devices may stay idle."""
    size, _ = count_samples(batch)
    active = max(1, min(len(devices), size // 2))

    def cut(leaf: Any, own: slice, device: torch.device) -> Any:
        is_sized = isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0
        leaf = leaf[own] if is_sized and len(leaf) == size else leaf
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    bounds = pairwise(size * index // active for index in range(active + 1))
    return [
        map_leaves(partial(cut, own=slice(*own), device=device), batch)
        for own, device in zip(bounds, devices, strict=False)
    ]
