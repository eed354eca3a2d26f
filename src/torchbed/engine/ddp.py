"""`trainer=ddp`: each process holds the whole task, and their gradients are averaged."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # BatchNorm has no public base class.
from torch.nn.parallel import DistributedDataParallel

from torchbed.engine.batches import MicroBatch, Window
from torchbed.engine.gather import Gatherer, Report
from torchbed.engine.modules import sparse_parameters
from torchbed.engine.runtime import can_broadcast
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import StepOutput, Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some


class MultiRank(Strategy):
    """The base of strategies with a process per device. It gathers rows and pools the weights."""

    def setup(self) -> None:
        super().setup()
        self._parameters = list(self.task.parameters())
        self._gatherer = Gatherer(self.runtime)
        self._is_in_backward = False

        def gather(tensor: Tensor) -> Tensor:  # a function, which copying the task doesn't enter
            if self._is_in_backward:
                raise UsageError(
                    "all_gather can't run in a block that activation checkpointing recomputes. "
                    "Have the block return the tensor, and gather it in the step."
                )
            return self._all_gather(tensor)

        is_compiled = self.settings.compile
        self.task.trainer_gather = torch.compiler.disable(gather) if is_compiled else gather

    def start_update(self, objective: str | None, window: Window) -> None:
        super().start_update(objective, window)
        self._gatherer.reset()
        self._losses: list[bool] = []  # Whether each batch so far had one. Subclasses append.

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        try:
            yield
        finally:
            self._is_in_backward = False

    def pool_weights(self, weight: Any, is_last: bool) -> Any:
        # A gather sends gradients between the ranks, so they then need one divisor.
        if not (is_last or self._gatherer.has_gathered):
            return None
        return self._pool(weight)

    def others_have_loss(self) -> bool:
        return bool(self._reports.has_loss.any())

    def complete_loss(self, loss: Tensor | None) -> Tensor:
        self._gatherer.position += 1
        self._is_in_backward = True
        return sum(self._gatherer.take_zeros(), super().complete_loss(loss))

    def evaluating(self) -> AbstractContextManager[Any]:
        self.runtime.broadcast(self.task.buffers())
        return super().evaluating()

    def run_steps(
        self, step: Callable[[Any], Any], batches: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        for micro_batch in batches:
            self._gatherer.position = micro_batch.position
            yield micro_batch, self.call_step(step, micro_batch.batch)
        self._gatherer.end_evaluation()

    def _pool(self, weight: Any) -> Tensor:
        is_sum, losses = weight is None, self._losses
        # A rank that has missed a batch can't know whether the others gather in it.
        waits = self._gatherer.has_gathered or not all(losses)
        own = Report(
            waits=waits, weight=0 if is_sum else weight, is_sum=is_sum, has_loss=any(losses)
        )
        self._reports = reports = self._gatherer.end_forward(own, returned_loss=losses[-1])
        return reports.weight.sum().where(reports.is_sum.sum() == 0, 1) / self.runtime.world_size

    def _all_gather(self, tensor: Tensor) -> Tensor:
        return self._gatherer.all_gather(tensor)


class Wrapped(nn.Module):
    """What DDP wraps. It hooks into `forward`, and the task's own is for inference."""

    def __init__(self, task: Task, device: torch.device, find_unused: bool) -> None:
        super().__init__()
        self.task, self.sparse = task, sparse_parameters(task)
        # DDP needs one gradient from a rank without a loss. A zero for a parameter that no rank
        # used would let momentum move it, so this one stands in.
        self.spare = nn.Parameter(torch.zeros((), device=device)) if find_unused else None
        self._ddp_params_and_buffers_to_ignore = [  # DDP has no public way to leave out a buffer
            name
            for name, each in self.named_buffers(remove_duplicate=False)
            if not can_broadcast(each)
        ]

    def forward(self, step: Callable[..., StepOutput], *args: Any, **kwargs: Any) -> StepOutput:
        return step(*args, **kwargs)

    def empty_step(self) -> Tensor:
        """A loss whose backward pass adds nothing, and has DDP average the gradients."""
        trained = [p for p in self.task.parameters() if p.requires_grad]
        if self.spare is not None:
            trained = [self.spare, *(p for p in trained if p in self.sparse)]
        return torch.stack([self._zero(parameter) for parameter in trained]).sum()

    def _zero(self, parameter: Tensor) -> Tensor:
        if parameter in self.sparse:
            no_rows = parameter.new_zeros(0, dtype=torch.long)
            return nn.functional.embedding(no_rows, parameter, sparse=True).sum().float()
        return parameter.sum().real.float() * 0


class DDP(MultiRank):
    """Evaluation uses no wrapper, so ranks with fewer batches can't make others hang."""

    def setup(self) -> None:
        if self.settings.sync_batchnorm:
            synchronize_batch_norms(self.task, self.runtime.device_group)
        super().setup()
        # For each objective: which parameters required gradients, and the wrapper for those.
        self._wrappers: dict[str | None, tuple[list[bool], DistributedDataParallel]] = {}

    def start_update(self, objective: str | None, window: Window) -> None:
        """A wrapper covers what required gradients when it was built, so unfreezing renews it."""
        super().start_update(objective, window)
        trained = [parameter.requires_grad for parameter in self._parameters]
        if objective not in self._wrappers or self._wrappers[objective][0] != trained:
            self._wrappers[objective] = trained, self._wrap()
        self._wrapper = self._wrappers[objective][1]

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        """DDP averages during the last backward pass, unless that has no loss or has gathered."""
        with super().sync_gradients(enabled), ExitStack() as self._pass:
            self._syncs = True
            if not enabled:
                self._stop_syncing()
            yield
        if not enabled:
            return
        if self._syncs:
            self._check_all_reduced()
        else:
            self._sync_afterwards()
        self._copy_to_idle_ranks()

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        output = self._wrapper(partial(self._step, micro_batch, objective))
        self._losses.append(output is not None)
        return output

    @torch.no_grad()
    def check_weights(self) -> None:
        """Refuses weights that differ between the ranks by more than rounding."""
        differing = []
        for name, parameter in self.task.named_parameters():
            if can_broadcast(parameter):
                self.runtime.broadcast([mains := parameter.clone()])
                if not torch.allclose(parameter, mains, rtol=1e-4, atol=1e-6, equal_nan=True):
                    differing.append(name)
        if differing := max(self.runtime.all_gather_object(differing), key=len):
            raise UsageError(
                f"The ranks hold different values of {list_some(differing)}, so they no longer "
                "train one model. Each must change its weights and its optimizer in the same way. "
                "Usual causes: a write that depends on the rank's batch (use self.all_gather), on "
                "a draw or on context.is_main; an embedding's max_norm; unfreezing within a step."
            )

    def _step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        output = super().training_step(micro_batch, objective)
        # Ranks would reach a gather's backward pass and DDP's sums in different orders.
        if output is None or self._gatherer.has_gathered:
            self._stop_syncing()
        return output

    def _stop_syncing(self) -> None:
        """DDP looks at this when the wrapper's forward pass ends."""
        self._syncs = False
        self._pass.enter_context(self._wrapper.no_sync())

    def _sync_afterwards(self) -> None:
        if any(self._losses) and self._unused() and not self.settings.find_unused_parameters:
            self._refuse_unused()
        self._wrapper(self._wrapper.module.empty_step).backward()

    def _copy_to_idle_ranks(self) -> None:
        """A step may change what no optimizer does, such as a teacher's weights or a queue."""
        runtime = self.runtime
        counts = [status.filled for status in runtime.status.statuses()]
        if min(counts) < (most := max(counts)):
            frozen = [parameter for parameter in self._parameters if not parameter.requires_grad]
            tensors = [*frozen, *self.task.buffers()]
            runtime.broadcast(tensors, counts.index(most), receive=counts[runtime.rank] < most)

    def _wrap(self) -> DistributedDataParallel:
        find_unused = self.settings.find_unused_parameters
        wrapper = DistributedDataParallel(
            Wrapped(self.task, self.runtime.device, find_unused),
            process_group=self.runtime.device_group,
            find_unused_parameters=find_unused,
            init_sync=not self._wrappers,  # Later on, it would hide weights that differ.
        )
        # DDP reorders its buckets, and so its sums, after the first backward pass (but not with
        # find_unused_parameters). An empty pass makes that order the same in a continued run.
        if not find_unused:
            wrapper(wrapper.module.empty_step).backward()
            self.task.zero_grad()
        return wrapper

    def _check_all_reduced(self) -> None:
        """DDP itself complains one update later, and not at all after the last."""
        try:
            self._wrapper._check_reducer_finalized()  # it has no public counterpart
        except RuntimeError:
            self._refuse_unused()

    def _unused(self) -> list[str]:
        return [n for n, p in self.task.named_parameters() if p.requires_grad and p.grad is None]

    def _refuse_unused(self) -> NoReturn:
        raise UsageError(
            f"The loss leaves parameters unused ({list_some(self._unused()) or 'in one batch'}). "
            "Freeze those, or set trainer.find_unused_parameters=true."
        ) from None


def synchronize_batch_norms(task: nn.Module, group: Any) -> None:
    """`trainer.sync_batchnorm`: BatchNorm takes its statistics over all ranks' samples.

    torch's converter also replaces subclasses, and so drops whatever they add. So a module that
    holds such subclasses converts them in a method `use_sync_batchnorm`.
    """
    for module in list(task.modules()):
        if convert := getattr(module, "use_sync_batchnorm", None):
            convert()
    for name, module in task.named_modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            module.__class__ = nn.SyncBatchNorm  # The module keeps its hooks and all its places.
        if isinstance(module, nn.SyncBatchNorm):
            module.process_group = group
        elif isinstance(module, _BatchNorm):
            raise UsageError(
                f"trainer.sync_batchnorm can't convert {name} ({type(module).__name__}) without "
                "changing what it computes. In setup, replace it with a subclass of SyncBatchNorm."
            )
