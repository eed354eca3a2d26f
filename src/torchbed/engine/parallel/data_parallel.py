"""`trainer=dp`: one process divides each batch among its GPUs."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.containers import batch_size, map_leaves
from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime


class DataParallel(Strategy):
    @cached_property
    def _forward(self) -> Callable[..., StepOutput]:
        return WeightedDataParallel(WeightedStep(self.task, self.runtime), self.runtime.devices)


class WeightedStep(nn.Module):
    """One device's `training_step`, which always says how much its samples count."""

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__()
        self.task, self.runtime = task, runtime

    def forward(self, batch: Any, **kwargs: Any) -> StepOutput:
        with self.runtime.autocast():  # DataParallel's threads would fall back to float16
            output = self.task.training_step(batch, **kwargs)
        values = output if isinstance(output, Mapping) else {"loss": output}
        return {"weight": batch_size(batch), **values}


class WeightedDataParallel(nn.DataParallel[WeightedStep]):
    """Joins the devices' outputs by their weights, where DataParallel would stack them."""

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> tuple[Any, Any]:
        # A checkpoint holds the generators of the host and of the first device only.
        for index in device_ids[1:]:
            torch.cuda.default_generators[index].manual_seed(int(torch.randint(2**62, ())))
        parts = divide(inputs[0], [torch.device("cuda", index) for index in device_ids])
        return [(part,) for part in parts], [kwargs] * len(parts)

    def gather(self, outputs: Any, output_device: Any) -> dict[str, Any]:
        weights = [torch.as_tensor(output["weight"]).to(output_device) for output in outputs]
        total = torch.stack(weights).sum()
        joined = {"weight": total}
        for name in outputs[0].keys() - {"weight", "preds", "target"}:
            values = [torch.as_tensor(output[name]).to(output_device) for output in outputs]
            if name == "outputs":
                joined[name] = torch.cat(list(map(torch.atleast_1d, values)))
            else:
                weighted = [value * weight for value, weight in zip(values, weights, strict=True)]
                joined[name] = torch.stack(weighted).sum() / total
        return joined


def divide(batch: Any, devices: list[torch.device]) -> list[Any]:
    """Splits the batch evenly. BatchNorm can't take a lone sample, so devices may stay idle."""
    size = batch_size(batch)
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
