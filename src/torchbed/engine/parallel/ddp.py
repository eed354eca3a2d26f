"""`trainer=ddp`: each process holds the whole task, and their gradients are averaged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.parallel.strategy import Strategy
from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError


class TrainingStep(nn.Module):
    """DDP wraps a module's `forward`, and the task's own is for inference."""

    def __init__(self, task: Task, step: Callable[..., StepOutput]) -> None:
        super().__init__()
        self.task, self.step = task, step

    def forward(self, batch: Any, **kwargs: Any) -> StepOutput:
        if batch is None:  # a rank without samples adds a zero to every gradient
            trained = [p for p in self.task.parameters() if p.requires_grad]
            return torch.stack([parameter.sum().float() * 0 for parameter in trained]).sum()
        return self.step(batch, **kwargs)


class DDP(Strategy):
    _forward: DistributedDataParallel

    def __init__(self, task: Task, runtime: Runtime) -> None:
        super().__init__(task, runtime)
        # For each objective: which parameters required gradients, and the wrapper for those.
        self._wrappers: dict[str | None, tuple[list[bool], DistributedDataParallel]] = {}

    def setup(self) -> None:
        if self.settings.sync_batchnorm:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.task, self.runtime.device_group)
        super().setup()
        self._parameters = list(self.task.parameters())

    def start_update(self, objective: str | None) -> None:
        """A wrapper covers what required gradients when it was built, so unfreezing renews it."""
        super().start_update(objective)
        trained = [parameter.requires_grad for parameter in self._parameters]
        if objective not in self._wrappers or self._wrappers[objective][0] != trained:
            self._wrappers[objective] = trained, self._wrap()
        self._forward = self._wrappers[objective][1]

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        if enabled:
            yield
            self._check_all_reduced()
        else:
            with self._forward.no_sync():
                yield

    def start_evaluation(self) -> None:
        # Evaluation then needs no wrapper, so ranks with fewer batches can't make others hang.
        self.runtime.broadcast_buffers(self.task)

    def _loss_without_samples(self) -> Tensor:
        return self._forward(None)

    def _wrap(self) -> DistributedDataParallel:
        wrapper = DistributedDataParallel(
            TrainingStep(self.task, self._compiled_step()),
            process_group=self.runtime.device_group,
            find_unused_parameters=self.settings.find_unused_parameters,
        )
        # DDP reorders its buckets, and so its sums, after the first backward pass (but not with
        # find_unused_parameters). An empty pass makes that order the same in a continued run.
        if not self.settings.find_unused_parameters:
            wrapper(None).backward()
            self.task.zero_grad()
        return wrapper

    def _check_all_reduced(self) -> None:
        """DDP itself complains one update later, and not at all after the last."""
        try:
            self._forward._check_reducer_finalized()  # it has no public counterpart
        except RuntimeError:
            named = self.task.named_parameters()
            unused = [name for name, p in named if p.requires_grad and p.grad is None]
            raise UsageError(
                f"The loss leaves parameters unused ({', '.join(unused[:4]) or 'in one batch'}). "
                "Freeze those, or set trainer.find_unused_parameters=true."
            ) from None
