"""Runs a training step on each GPU through `nn.DataParallel`, and joins the outputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine.batches import MicroBatch, count_samples
from torchbed.engine.metrics import RESERVED, SeveralOutputs
from torchbed.engine.runtime import Runtime
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Mean, StepOutput, Sum, Task
from torchbed.extras.data_parallel.division import divide, even_counts, move_to
from torchbed.utils.errors import UsageError


def make_strategy(task: Task, runtime: Runtime, seed: int) -> Strategy | None:
    settings = runtime.settings
    if settings.sync_batchnorm or settings.compile or settings.precision == 64:
        raise UsageError(
            "trainer=dp can't do sync_batchnorm, compile or precision=64. Use trainer=ddp."
        )
    return DataParallel(task, runtime, seed) if len(runtime.devices) > 1 else None


class DataParallel(Strategy):
    def setup(self) -> None:
        super().setup()
        self.task.trainer_gather = _refuse_gather
        if self.task_metrics.objects:
            name = min(self.task_metrics.objects)
            raise UsageError(
                f"Under trainer=dp, each GPU would update a copy of {name}. Put that metric under "
                "model.metrics, or use trainer=ddp."
            )
        step = WeightedStep(self.task, self.runtime)
        self.forward = WeightedDataParallel(step, self.runtime.devices)

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        # Not its number of samples: a time chunk weighs as much as its steps.
        kwargs = {**(micro_batch.kwargs or {}), "batch_weight": micro_batch.size}
        return super().training_step(replace(micro_batch, kwargs=kwargs), objective)


def _refuse_gather(tensor: Tensor) -> Tensor:
    raise UsageError("Under trainer=dp, all_gather would see one GPU's rows. Use trainer=ddp.")


class WeightedStep(nn.Module):
    """One device's `training_step`, which always says how much its samples count."""

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__()
        self.task, self.runtime = task, runtime

    def forward(self, batch: Any, batch_weight: float | None, **kwargs: Any) -> StepOutput:
        with self.runtime.autocast():  # DataParallel's threads would fall back to float16
            output = self.task.training_step(batch, **kwargs)
        if output is None:
            return None
        values = output if isinstance(output, Mapping) else {"loss": output}
        if batch_weight is None and "weight" not in values:
            raise UsageError(
                "trainer=dp needs these batches' sizes. Give the task a batch_size method."
            )
        return {"weight": batch_weight, **values}


class WeightedDataParallel(nn.DataParallel[WeightedStep]):
    """Joins the devices' outputs by their weights, where DataParallel would stack them."""

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> tuple[Any, Any]:
        devices = self.module.runtime.devices
        # A checkpoint holds the generators of the host and of the first device only.
        for device in [each for each in devices[1:] if each.type == "cuda"]:
            torch.cuda.default_generators[device.index].manual_seed(int(torch.randint(2**62, ())))
        size = count_samples(inputs[0]) if "hidden" in kwargs else kwargs["batch_weight"]
        parts = divide(inputs[0], devices, size)
        own_kwargs = [dict(kwargs) for _ in parts]
        for index, own in enumerate(own_kwargs):
            if size and len(parts) > 1:
                own["batch_weight"] *= even_counts(size, len(parts))[index] / size
            if own.get("hidden") is not None:
                own["hidden"] = move_to(devices[index], own["hidden"][index])
        return [(part,) for part in parts], own_kwargs

    def gather(self, outputs: Any, output_device: Any) -> dict[str, Any] | None:
        hidden = [output and output.get("hidden") for output in outputs]
        if not (outputs := [output for output in outputs if output is not None]):
            return None

        def stack(values: Iterable[Any]) -> Tensor:
            return torch.stack([torch.as_tensor(x).to(output_device).squeeze() for x in values])

        def mean(values: Tensor, weights: Tensor) -> Tensor:
            # A mean of nothing may be NaN.
            return (values.where(weights != 0, 0) * weights).sum() / weights.sum().clamp(min=1e-30)

        joined: dict[str, Any] = {"weight": stack(each["weight"] for each in outputs).sum()}
        for name in dict.fromkeys(
            name for each in outputs for name in each if name not in RESERVED
        ):
            having = [output for output in outputs if name in output]
            values = [output[name] for output in having]
            if isinstance(values[0], Sum):
                joined[name] = Sum(stack(each.value for each in values).sum())
            elif isinstance(values[0], Mean) or len(having) < len(outputs):
                pairs = [
                    x[name] if isinstance(x[name], Mean) else (x[name], x["weight"]) for x in having
                ]
                means, weights = map(stack, zip(*pairs, strict=True))
                joined[name] = Mean(mean(means, weights), weights.sum())
            else:
                joined[name] = mean(stack(values), stack(each["weight"] for each in outputs))
        # Neither is joined, since only the task knows their layout.
        if collected := [output["outputs"] for output in outputs if "outputs" in output]:
            joined["outputs"] = SeveralOutputs(collected)
        if any(each is not None for each in hidden):
            joined["hidden"] = hidden
        return joined
