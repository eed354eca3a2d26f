"""The interface of all strategies, as it is for a single device."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchbed.engine.blocks import find_blocks
from torchbed.engine.checkpoints.storage import Storage
from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.gradients import total_norm
from torchbed.engine.meta import MetaInit
from torchbed.engine.precision import to_32_bits, to_64_bits
from torchbed.engine.recompute import recomputing
from torchbed.engine.runtime import NO_CONTEXT, Runtime
from torchbed.engine.shards import is_sharded
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)


class Strategy:
    """Places the task and calls its steps.

    Each rank calls each method, also for a batch of which it got no sample, so a subclass may
    communicate in them.
    """

    def __init__(self, task: Task, runtime: Runtime, seed: int = 0) -> None:
        self.task, self.runtime, self.settings = task, runtime, runtime.settings
        self.blocks = find_blocks(task, self.settings.blocks)
        self.storage = Storage(runtime)  # saves and loads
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
        self._refuse_sharded_task()
        if not runtime.has_float64:
            to_32_bits(task)
        if runtime.dtype:
            to_64_bits(task)
        self.meta = MetaInit(task, self.blocks, self._seed)
        self._place()
        if self.settings.activation_checkpointing:
            self.in_force.enter_context(recomputing(self.blocks))
        if self.settings.compile:
            task.trainer_progress.keep_tensors_on(runtime.device)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Called once they are built."""
        self._refuse_sharded_task()

    def make_scaler(self) -> torch.amp.GradScaler:
        is_needed = self.settings.precision == "16-mixed"
        return torch.amp.GradScaler(self.runtime.device.type, enabled=is_needed)

    def teardown(self) -> None:
        """Leaves a task that works by itself."""
        self.task.trainer_gather = None

    def start_update(self, objective: str | None, window: list[MicroBatch]) -> None:
        """Called before a window's first forward pass, while there are no gradients."""
        if isinstance(self.settings.compile, str):
            torch.compiler.cudagraph_mark_step_begin()

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """Encloses one forward and backward pass. If enabled, it averages over the ranks."""
        return NO_CONTEXT

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        if not micro_batch.size:
            return None
        kwargs = micro_batch.kwargs
        if objective is not None:
            kwargs = {"objective": objective, **kwargs}
        batch, autocast = self.runtime.move(micro_batch.batch), self.runtime.autocast()
        if autocast is NO_CONTEXT and not kwargs:  # the plain case, at less cost
            return self._forward(batch)
        with autocast:
            return self._forward(batch, **kwargs)

    def pool_weights(self, weight: Any, is_last: bool) -> Any:
        """The ranks' mean of the losses' `weight` in this window so far. A `Sum` weighs 1 in all.

        Before the window's last batch it may be None, and each rank then goes by its own.
        """
        if not is_last:
            return None
        return 1 if weight is None else weight

    def others_have_loss(self) -> bool:
        """For a rank that has skipped all of its window. The host waits for the device."""
        return False

    def complete_loss(self, loss: Tensor | None) -> Tensor:
        """What to call `backward` on, also for a skipped batch."""
        if loss is None:
            return torch.zeros((), device=self.runtime.device, requires_grad=True)
        return loss

    def total_norm(self, gradients: Iterable[Tensor], order: float = 2.0) -> Tensor:
        return total_norm(gradients, order)

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> None:
        norm = self.total_norm(p.grad for p in parameters if p.grad is not None)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)

    def check_weights(self) -> None:
        """Called after a start's first update, and before each save."""

    def running_hook(self) -> AbstractContextManager[Any]:
        """Encloses each call of a callback's hook, and of the training's `reduce_epoch`."""
        return NO_CONTEXT

    def start_evaluation(self) -> None:
        """Called before a validation, a test or a prediction, with its weights in place."""

    def end_evaluation(self) -> None:
        """Called after one, also after an error, so it must not communicate."""

    def run_steps(
        self, step: Callable[[Any], Any], batches: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """Outside an update: yields each batch with what the step returns for it.

        The batches all have samples, and ranks may have unequal numbers of them. Read to the end.
        """
        for micro_batch in batches:
            yield micro_batch, self._call(step, micro_batch.batch)

    def _call(self, step: Callable[[Any], Any], batch: Any) -> Any:
        with self.runtime.autocast():
            return step(self.runtime.move(batch))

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

    def _refuse_sharded_task(self) -> None:
        kinds = {type(part).__name__ for part in self.task.modules()}
        if "FullyShardedDataParallel" in kinds or any(map(is_sharded, self.task.parameters())):
            raise UsageError(
                "The task is sharded already, so the trainer would neither update nor save it "
                "correctly. If it shards itself, remove that and use trainer=fsdp. If an earlier "
                "fit did, keep that fit's strategy, or load a checkpoint into a new task."
            )
