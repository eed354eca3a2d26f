"""The interface of all strategies, as it is for a single device."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbed.engine.blocks import find_blocks
from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.meta import MetaInit
from torchbed.engine.precision import to_32_bits, to_64_bits
from torchbed.engine.recompute import recomputing
from torchbed.engine.runtime import NO_CONTEXT, Runtime
from torchbed.engine.shards import mesh_of
from torchbed.engine.step_output import StepResult
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)


class Strategy:
    """Places the task and calls its steps.

    Each rank calls each method but `call`, also for a batch of which it got no sample, so a
    subclass may communicate in them.
    """

    def __init__(self, task: Task, runtime: Runtime, seed: int = 0) -> None:
        self.task, self.runtime, self.settings = task, runtime, runtime.settings
        self.blocks = find_blocks(task, self.settings.blocks)
        self.in_force = ExitStack()  # what lasts as long as the fit or the evaluation
        self._seed = seed

    def setup(self) -> None:
        """Puts the task on its devices. It may replace parameters: no optimizer has them yet."""
        task, runtime = self.task, self.runtime
        is_recurrent = any(isinstance(module, nn.RNNBase) for module in task.modules())
        if (
            is_recurrent
            and runtime.device.type == "cuda"
            and self.settings.precision == "bf16-mixed"
        ):
            log.warning(
                "Under autocast, cuDNN may run recurrent layers in float16, where small gradients "
                "vanish. trainer.precision=16-mixed guards against that, and bf16-mixed doesn't."
            )
        _refuse_own_sharding(task)
        if not runtime.has_float64:
            to_32_bits(task)
        if runtime.dtype and not task.trainer_shards:
            to_64_bits(task)
        self.meta = MetaInit(task, self.blocks, self._seed)
        self._place()
        if self.settings.activation_checkpointing:
            self.in_force.enter_context(recomputing(self.blocks))
        if self.settings.compile:
            task.trainer_progress.keep_tensors_on(runtime.device)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        _refuse_own_sharding(self.task)

    def make_scaler(self) -> torch.amp.GradScaler:
        is_needed = self.settings.precision == "16-mixed"
        return torch.amp.GradScaler(self.runtime.device.type, enabled=is_needed)

    def teardown(self) -> None:
        """Leaves a task that works by itself."""
        self.task.trainer_gather = None

    def start_update(self, objective: str | None) -> None:
        """Called before a window's first forward pass, while there are no gradients."""
        if isinstance(self.settings.compile, str):
            torch.compiler.cudagraph_mark_step_begin()

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """Encloses one forward and backward pass. If enabled, it averages over the ranks."""
        return NO_CONTEXT

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        if not micro_batch.size:
            return self._step_without_samples()
        kwargs = micro_batch.kwargs
        if objective is not None:
            kwargs = {"objective": objective, **kwargs}
        batch, autocast = self.runtime.move(micro_batch.batch), self.runtime.autocast()
        if autocast is NO_CONTEXT and not kwargs:  # the plain case, at less cost
            return self._forward(batch)
        with autocast:
            return self._forward(batch, **kwargs)

    def end_forward(
        self, loss: Tensor | None, result: StepResult, micro_batch: MicroBatch
    ) -> tuple[Tensor, StepResult]:
        """A loss for `backward`, also of a skipped batch, and the batch's weight over all ranks."""
        if loss is None:
            loss = torch.zeros((), device=self.runtime.device, requires_grad=True)
        return loss, result

    def start_evaluation(self) -> None:
        """Called before a validation, a test or a prediction, with its weights in place."""

    def end_evaluation(self) -> None:
        """Called after one, also after an error, so it must not communicate."""

    def evaluation_step(self, step: Callable[[Any], Any], micro_batch: MicroBatch) -> Any:
        """Calls one of the task's evaluation steps. What an empty batch returns is ignored."""
        return self.call(step, micro_batch.batch) if micro_batch.size else None

    def call(self, step: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
        """Calls one of the task's steps outside an update. Other ranks need not."""
        with self.runtime.autocast():
            return step(self.runtime.move(batch), **kwargs)

    def wait_for_gathers(self) -> None:
        """Called after a task's steps outside an update, while other ranks may still gather."""

    @cached_property
    def _forward(self) -> Callable[..., StepOutput]:
        """The task's `training_step`, inside whatever this strategy wraps around it."""
        return self._compiled_step()

    def _place(self) -> None:
        self.meta.fill()
        self.task.to(self.runtime.device)

    def _compiled_step(self) -> Callable[..., StepOutput]:
        if not (mode := self.settings.compile):
            return self.task.training_step
        # Automatic dynamic shapes depend on what was seen so far, which a resume changes.
        dynamic = False if self.settings.deterministic else None
        return torch.compile(
            self.task.training_step, mode=None if mode is True else mode, dynamic=dynamic
        )

    def _step_without_samples(self) -> StepOutput:
        return None


def _refuse_own_sharding(task: Task) -> None:
    has_fsdp_1 = any(type(part).__name__ == "FullyShardedDataParallel" for part in task.modules())
    if has_fsdp_1 or (mesh_of(task) is not None and not task.trainer_shards):
        raise UsageError(
            "The task shards its own weights, which the trainer would neither update nor save "
            "correctly. Remove that, and use trainer=fsdp: trainer.blocks chooses the units."
        )
