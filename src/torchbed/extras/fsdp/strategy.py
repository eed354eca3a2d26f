"""The strategy: it runs the task's steps through the sharded root, with fillers on idle ranks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine import rng
from torchbed.engine.batches import MicroBatch
from torchbed.engine.ddp import MultiRank
from torchbed.engine.metrics import loss_of
from torchbed.engine.optim import scale_gradients
from torchbed.engine.runtime import NO_CONTEXT, Runtime
from torchbed.engine.shards import is_sharded
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Mean, StepOutput, Sum, Task
from torchbed.extras.fsdp import fillers, optim, refusals
from torchbed.extras.fsdp.mesh import make_mesh, ranks_by_node
from torchbed.extras.fsdp.order import Event
from torchbed.extras.fsdp.reading import ReadingWhole
from torchbed.extras.fsdp.sharded_task import ShardedTask
from torchbed.extras.fsdp.storage import ShardedStorage
from torchbed.extras.large_models.plugin import start_meta_init
from torchbed.utils.errors import UsageError

log = logging.getLogger(__name__)

SHARDED = "trainer_shards"  # the task's attribute that keeps its `ShardedTask`

_READ = Event("reads sharded weights", "Read them on every rank, and ask for context.is_main later")
_SKIP = Event("skips its batch", "In place of None, return Mean(loss * 0, 0)")


def make_strategy(task: Task, runtime: Runtime, seed: int) -> Strategy | None:
    refusals.check_settings(runtime.settings)
    rows = ranks_by_node(runtime)
    return FSDP(task, runtime, seed, rows) if len(rows[0]) > 1 else None


class FSDP(MultiRank):
    """The task stays sharded after a fit, since no rank may have room for all of it."""

    def __init__(self, task: Task, runtime: Runtime, seed: int, rows: list[list[int]]) -> None:
        super().__init__(task, runtime, seed)
        self._rows = rows
        self._fillers: dict[int, MicroBatch] = {}  # The keys are places in the window.
        self._is_filler = False
        self._may_gather = True  # whether the ranks are on their shares of one batch

    def setup(self) -> None:
        super().setup()
        self.order, self.storage = self.sharded.order, ShardedStorage(self.runtime, self.sharded)
        self._reading = partial(ReadingWhole, partial(self.order.note, _READ))
        self._guard = refusals.Guard(self.task)
        self.cleanup.enter_context(refusals.explaining_errors(bool(self.runtime.autocast_dtype)))
        self.cleanup.enter_context(self.order.answering())

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        refusals.check_optimizers(self.task, optimizers)
        self.sharded.find_unused(self.settings.find_unused_parameters)
        enter = self.cleanup.enter_context
        for each in optimizers:
            if optim.lacks_fused_kernel(each):
                enter(optim.enclosing_steps(each, partial(optim.unfused, each)))
            if optim.may_read_norms(each):
                enter(optim.enclosing_steps(each, self._reading_in_optimizer))

    def make_scaler(self) -> torch.amp.GradScaler:
        return optim.ShardedScaler(self.runtime)

    def start_update(self, objective: str | None, window: list[MicroBatch]) -> None:
        super().start_update(objective, window)
        self._objective, self._window = objective, window
        for unit in self.sharded.units:
            unit.used.clear()
        self.runtime.broadcast(self.task.buffers())  # DDP does so too.

    @contextmanager
    def sync_gradients(self, enabled: bool) -> Iterator[None]:
        """Every pass is reduced, or each rank would hold whole gradients until the last."""
        with super().sync_gradients(enabled), self.sharded.stepping(("training", self._objective)):
            yield
        if enabled:
            for unit in self.sharded.units:
                unit.writes.end_update()
            self._complete_gradients()

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        output = self.sharded.run_training(partial(self._step, micro_batch, objective))
        self.order.note(_SKIP if output is None else Event("returns a loss"))
        self._losses.append(output is not None)
        self.sharded.prefetch_for_backward()  # It travels while the ranks pool their weights.
        return output

    def pool_weights(self, weight: Any, is_last: bool) -> Any:
        # Every pass is reduced, so the ranks need one divisor from the first loss on.
        is_first_loss = self._losses[-1] and sum(self._losses) == 1
        return self._pool(weight) if is_first_loss else super().pool_weights(weight, is_last)

    def complete_loss(self, loss: Tensor | None) -> Tensor:
        zeros = torch.stack([zero for _, zero in self.sharded.step.zeros])
        return super().complete_loss(loss) + zeros.sum()

    def total_norm(self, gradients: Iterable[Tensor], order: float = 2.0) -> Tensor:
        return optim.total_norm(gradients, order)

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> None:
        norm = self.total_norm(p.grad for p in parameters if p.grad is not None)
        scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1))

    def check_weights(self) -> None:
        written = [unit.name for unit in self.sharded.units if unit.writes.has_found]
        refusals.check_writes(max(self.runtime.all_gather_object(written), key=len))
        self._guard.check()

    def running_hook(self) -> AbstractContextManager[Any]:
        return self._reading()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            self.check_weights()
            with self.sharded.root_in_use():
                with self.order.section("evaluation"):
                    self.sharded.root.unshard()
                with self._reading():
                    yield

    def run_steps(
        self, step: Callable[[Any], Any], batches: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        for own, positions in fillers.rounds(self.runtime, batches):
            if step == self.task.predict_step:
                output = self._predict_together(own, positions)
            else:
                micro_batch = fillers.own_or_filler(self.runtime, own, list(positions))
                self._is_filler, self._may_gather = own is None, len({*positions.values()}) == 1
                with NO_CONTEXT if own else self.task_metrics.restoring():
                    output = self.call_step(step, micro_batch.batch)
            if own:
                yield own, output

    def _step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        if not self._losses:  # The root's gather has given the ranks' statuses time to arrive.
            self._fillers = fillers.borrow_fillers(self.runtime, self._window)
        filler = self._fillers.get(len(self._losses))
        self._is_filler = filler is not None
        with self.task_metrics.restoring() if filler else NO_CONTEXT:  # A filler counts in none.
            output = super().training_step(filler or micro_batch, objective)
        self._is_filler = False
        if refusals.checked_output(output) is None or filler is None:
            return output
        zero, loss = loss_of(output) * 0, output["loss"] if isinstance(output, Mapping) else output
        return Sum(zero) if isinstance(loss, Sum) else Mean(zero, 0)

    def _predict_together(self, own: MicroBatch | None, positions: dict[int, float]) -> Any:
        """All ranks run each rank's batch, since a text that is generated has no fixed length."""
        kept = None
        for rank, position in positions.items():
            batch, self._may_gather = fillers.lend(self.runtime, own, rank).batch, False
            with rng.isolated(rng.derive(self.seed, rank, position), self.runtime.device):
                output = self.call_step(self.task.predict_step, batch)
            kept = output if rank == self.runtime.rank else kept
        return kept

    def call_step(self, step: Callable[[Any], Any], batch: Any) -> Any:
        self._gatherer.reset()
        with self.sharded.stepping(getattr(step, "__name__", None)):
            output = self.sharded.run(partial(super().call_step, step, batch))
        self._is_filler, self._may_gather = False, True  # A callback may gather too.
        return refusals.checked_output(output)

    def _complete_gradients(self) -> None:
        """Averages those of the whole parameters, and drops the zeros of what no rank has used."""
        runtime = self.runtime
        whole = [x for x in self._parameters if x.requires_grad and not is_sharded(x)]
        used: dict[Tensor, bool] = {each: each.grad is not None for each in whole}
        if self.settings.find_unused_parameters:
            for unit in self.sharded.units:
                used |= {each: place in unit.used for place, each in enumerate(unit.parameters)}
        if not used:
            return
        own = [x.new_zeros(x.numel()) if x.grad is None else x.grad.flatten() for x in whole]
        if whole:
            means = runtime.all_reduce_sum(torch.cat(own)) / runtime.world_size
            for parameter, mean in zip(whole, means.split([*map(len, own)]), strict=True):
                parameter.grad = mean.view_as(parameter).to(parameter.dtype, copy=True)
        for each, is_used in zip(used, runtime.all_reduce_max(*used.values()), strict=True):
            if not is_used:  # A zero would let momentum move it.
                each.grad = None

    @contextmanager
    def _reading_in_optimizer(self) -> Iterator[None]:
        with self.order.section("optimizer"), self._reading():
            yield

    def _all_gather(self, tensor: Tensor) -> Tensor:
        if not self._may_gather:
            raise UsageError(
                "Under trainer=fsdp, all_gather works neither in predict_step nor where ranks take "
                "a loader's batches in turns. Pass the loader's Dataset, or use trainer=ddp."
            )
        self.order.note(Event("calls all_gather"))
        return super()._all_gather(tensor[:0] if self._is_filler and tensor.ndim else tensor)

    def place(self) -> None:
        task, runtime = self.task, self.runtime
        meta = start_meta_init(task, self.settings, self.seed)
        if SHARDED not in vars(task):
            refusals.check_task(task)
            mesh = make_mesh(runtime, self._rows)
            vars(task)[SHARDED] = ShardedTask(task, meta.blocks, meta, mesh, runtime)
            log.info("%s", vars(task)[SHARDED].describe())
        self.sharded: ShardedTask = vars(task)[SHARDED]
        refusals.check_precision(self.sharded.runtime.settings, self.settings)

    def refuse_sharded_task(self) -> None:
        if SHARDED not in vars(self.task):
            super().refuse_sharded_task()
