"""The strategy: it runs the task's steps through its units, and completes the gradients."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.containers import on_host
from torchbed.engine.contracts import StepOutput, Task
from torchbed.engine.feeds import MicroBatch
from torchbed.engine.gradients import scale_gradients
from torchbed.engine.parallel.fsdp import refusals
from torchbed.engine.parallel.fsdp.mesh import make_mesh
from torchbed.engine.parallel.fsdp.reading import reading_whole
from torchbed.engine.parallel.fsdp.scaler import ShardedScaler
from torchbed.engine.parallel.fsdp.sharded_task import ShardedTask
from torchbed.engine.parallel.multi_rank import MultiRank
from torchbed.engine.runtime import Runtime
from torchbed.engine.shards import is_sharded
from torchbed.engine.step_output import StepResult

log = logging.getLogger(__name__)


class FSDP(MultiRank):
    """The task stays sharded after a fit, since no rank may have room for all of it."""

    def __init__(self, task: Task, runtime: Runtime, seed: int, rows: list[list[int]]) -> None:
        super().__init__(task, runtime, seed)
        self._rows = rows
        self._is_borrowing = False

    def setup(self) -> None:
        super().setup()
        self._whole = [each for each in self._parameters if not is_sharded(each)]
        self._guard = refusals.Guard(self.task, self.sharded.blocks)
        self.in_force.enter_context(self._guard.watching())
        roll_call = self.sharded.roll_call
        self.in_force.enter_context(reading_whole(roll_call.mesh, roll_call.agree_to_read))
        for unit in self.sharded.units:
            unit.finds_unused = self.settings.find_unused_parameters
        self.runtime.meet = roll_call.meet  # type: ignore[method-assign]
        self.runtime.caches_casts = False  # the cache would keep every block whole, in 16 bits

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        super().check_optimizers(optimizers)
        refusals.check_optimizers(self.task, optimizers)

    def make_scaler(self) -> torch.amp.GradScaler:
        return ShardedScaler(self.runtime)

    def start_update(self, objective: str | None) -> None:
        super().start_update(objective)
        self.runtime.broadcast(self.task.buffers())  # as DDP does
        self.sharded.roll_call.take_gradients()  # of a callback's backward pass
        for unit in self.sharded.units:
            unit.used.clear()

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        """Every pass is reduced, or each rank would hold whole gradients until the last."""
        with self.sharded.undisturbed():  # the backward pass may recompute modules
            yield
        self.runtime.meet()
        for unit, gradients in self.sharded.roll_call.take_gradients().items():
            unit.add_gradients(gradients)
        self._shares.confirm()
        self._guard.check_assignments()
        if enabled:
            self._sum_whole_gradients()
            if self.settings.find_unused_parameters:
                self._drop_unused_gradients()
            if (factor := self._shares.correction()) is not None:
                scale_gradients(self._parameters, factor)

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        """A rank without samples repeats another's step, and drops the result. The step may
        change weights, such as a teacher's, of which this rank holds rows."""
        runtime, has_samples = self.runtime, micro_batch.size > 0
        lender, is_needed = runtime.all_reduce_max(
            runtime.rank if has_samples else -1, not has_samples
        )
        if is_needed and lender >= 0:
            own = (micro_batch.batch, micro_batch.kwargs) if runtime.rank == lender else None
            batch, kwargs = runtime.from_rank(on_host(own), lender)
            if not has_samples:
                micro_batch = micro_batch._replace(batch=batch, size=1, kwargs=runtime.move(kwargs))
        self._is_borrowing = not has_samples
        step = partial(super().training_step, micro_batch, objective)

        def own_step() -> StepOutput:
            output = step()
            return output if has_samples else None

        # The zero leads every rank's backward pass through the root, which ends FSDP's step.
        zero = torch.zeros((), device=runtime.device, requires_grad=True)
        with self.sharded.passes.recording():
            output, zero = self.sharded.run(lambda: (own_step(), zero * 0))
        self._zeros, self._is_borrowing = [zero], False
        return output

    def end_forward(
        self, loss: Tensor | None, result: StepResult, micro_batch: MicroBatch
    ) -> tuple[Tensor, StepResult]:
        loss, pooled = super().end_forward(loss, result, micro_batch)
        loss = sum(self.sharded.passes.take_zeros(loss), loss)
        return loss / self.runtime.world_size, pooled  # the reductions are sums

    def start_evaluation(self) -> None:
        super().start_evaluation()
        self.sharded.hold()

    def end_evaluation(self) -> None:
        self.sharded.release()

    def call(self, step: Callable[..., Any], batch: Any, **kwargs: Any) -> Any:
        output = self.sharded.run(partial(super().call, step, batch, **kwargs))
        self.sharded.free()
        return refusals.checked_output(output)

    @cached_property
    def _forward(self) -> Callable[..., StepOutput]:
        return self._guard.around(self._compiled_step())

    def _place(self) -> None:
        task, runtime = self.task, self.runtime
        if task.trainer_shards is None:
            refusals.check_task(task)
            mesh = make_mesh(runtime, self._rows)
            task.trainer_shards = ShardedTask(task, self.blocks, self.meta, mesh, runtime)
            log.info("%s", task.trainer_shards.describe())
        self.sharded: ShardedTask = task.trainer_shards

    def _all_gather(self, tensor: Tensor) -> Tensor:
        is_dropped = self._is_borrowing and tensor.ndim
        return super()._all_gather(tensor[:0].detach() if is_dropped else tensor)

    def _sum_whole_gradients(self) -> None:
        for parameter in self._whole:
            if (
                parameter.requires_grad
                and self.runtime.all_reduce_max(parameter.grad is not None)[0]
            ):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.runtime.all_reduce_rows(own)

    def _drop_unused_gradients(self) -> None:
        """A zero for a parameter that no rank used would let momentum move it."""
        used = {each: each in unit.used for unit in self.sharded.units for each in unit.trained()}
        for parameter, is_used in zip(
            used, self.runtime.all_reduce_max(*used.values()), strict=True
        ):
            if not is_used:
                parameter.grad = None
