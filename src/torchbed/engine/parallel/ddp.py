"""`trainer=ddp`: each process holds the whole task, and their gradients are averaged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.gradients import scale_gradients, sparse_parameters
from torchbed.engine.parallel.gather import Gatherer
from torchbed.engine.parallel.multi_rank import MultiRank
from torchbed.engine.runtime import NO_CONTEXT, can_broadcast
from torchbed.utils.errors import UsageError


class TrainingStep(nn.Module):
    """DDP wraps a module's `forward`, and the task's own is for inference."""

    def __init__(
        self, task: Task, step: Callable[..., StepOutput], gatherer: Gatherer, find_unused: bool
    ) -> None:
        super().__init__()
        self.task, self.step, self.gatherer = task, step, gatherer
        self.sparse = sparse_parameters(task)
        # DDP needs one gradient from a rank without a loss. A zero for a parameter that no rank
        # used would let momentum move it, so this one stands in.
        device = gatherer.runtime.device
        self.spare = nn.Parameter(torch.zeros((), device=device)) if find_unused else None
        self._ddp_params_and_buffers_to_ignore = [  # DDP has no public way to leave out a buffer
            name
            for name, each in self.named_buffers(remove_duplicate=False)
            if not can_broadcast(each)
        ]

    def forward(self, batch: Any, **kwargs: Any) -> tuple[StepOutput, list[Tensor]]:
        """The step's output, and zeros that make its backward pass meet the other ranks'."""
        output = None if batch is None else self.step(batch, **kwargs)
        zeros = self.gatherer.take_zeros()
        if output is None:
            trained = [p for p in self.task.parameters() if p.requires_grad]
            if self.spare is not None:
                trained = [self.spare, *(p for p in trained if p in self.sparse)]
            zeros.append(torch.stack([self._zero(parameter) for parameter in trained]).sum())
        return output, zeros

    def _zero(self, parameter: Tensor) -> Tensor:
        if parameter in self.sparse:
            no_rows = parameter.new_zeros(0, dtype=torch.long)
            return nn.functional.embedding(no_rows, parameter, sparse=True).sum().float()
        return parameter.sum().real.float() * 0


class DDP(MultiRank):
    """Evaluation uses no wrapper, so ranks with fewer batches can't make others hang."""

    def setup(self) -> None:
        if self.settings.sync_batchnorm:
            nn.SyncBatchNorm.convert_sync_batchnorm(self.task, self.runtime.device_group)
        super().setup()
        # For each objective: which parameters required gradients, and the wrapper for those.
        self._wrappers: dict[str | None, tuple[list[bool], DistributedDataParallel]] = {}

    def start_update(self, objective: str | None) -> None:
        """A wrapper covers what required gradients when it was built, so unfreezing renews it."""
        super().start_update(objective)
        trained = [parameter.requires_grad for parameter in self._parameters]
        if objective not in self._wrappers or self._wrappers[objective][0] != trained:
            self._wrappers[objective] = trained, self._wrap()
        self._wrapper = self._wrappers[objective][1]
        # With several objectives, a step may unfreeze another's weights, which aren't stepped.
        self._frozen = [] if objective else [x for x in self._parameters if not x.requires_grad]

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        with NO_CONTEXT if enabled else self._wrapper.no_sync():
            yield
        if any(each.requires_grad and each.grad is not None for each in self._frozen):
            raise UsageError(
                "Under DDP, training_step can't unfreeze weights: each rank would update them its "
                "own way. Unfreeze them between steps, in a callback's on_step_end."
            )
        if (source := self._shares.confirm()) is not None:
            # A step may change what no optimizer does, such as a teacher's weights or a queue.
            frozen = [parameter for parameter in self._parameters if not parameter.requires_grad]
            self.runtime.broadcast([*frozen, *self.task.buffers()], source, not self._had_samples)
        if enabled:
            self._check_all_reduced()
            if (factor := self._shares.correction()) is not None:
                scale_gradients(self._parameters, factor)

    def _forward(self, batch: Any, **kwargs: Any) -> StepOutput:
        output, self._zeros = self._wrapper(batch, **kwargs)
        return output

    def _step_without_samples(self) -> StepOutput:
        return self._forward(None)

    def _wrap(self) -> DistributedDataParallel:
        find_unused = self.settings.find_unused_parameters
        wrapper = DistributedDataParallel(
            TrainingStep(self.task, self._compiled_step(), self._gatherer, find_unused),
            process_group=self.runtime.device_group,
            find_unused_parameters=find_unused,
        )
        # DDP reorders its buckets, and so its sums, after the first backward pass (but not with
        # find_unused_parameters). An empty pass makes that order the same in a continued run.
        if not find_unused:
            _, (zero,) = wrapper(None)
            zero.backward()
            self.task.zero_grad()
        return wrapper

    def _check_all_reduced(self) -> None:
        """DDP itself complains one update later, and not at all after the last."""
        try:
            self._wrapper._check_reducer_finalized()  # it has no public counterpart
        except RuntimeError:
            named = self.task.named_parameters()
            unused = [name for name, p in named if p.requires_grad and p.grad is None]
            raise UsageError(
                f"The loss leaves parameters unused ({', '.join(unused[:4]) or 'in one batch'}). "
                "Freeze those, or set trainer.find_unused_parameters=true."
            ) from None
