"""How the task runs on one device. `ddp.py` and some extras have subclasses for several."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchbed import extras
from torchbed.engine import rng
from torchbed.engine.batches import MicroBatch, Window
from torchbed.engine.checkpoints import Storage
from torchbed.engine.metric_objects import TaskMetrics
from torchbed.engine.modules import restoring_state
from torchbed.engine.runtime import NO_CONTEXT, Runtime, set_precision
from torchbed.engine.shards import is_sharded
from torchbed.engine.task import StepOutput, Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some


class Strategy:
    """Places the task, calls its steps, and clips its gradients.

    Each rank calls each method, also for a batch of which it got no sample, so a subclass may
    communicate in them.
    """

    def __init__(self, task: Task, runtime: Runtime, seed: int) -> None:
        self.task, self.runtime, self.settings, self.seed = task, runtime, runtime.settings, seed
        self.storage = Storage(runtime)  # writes and reads checkpoints
        self.cleanup = ExitStack()  # It unwinds when the fit or the evaluation ends.

    def setup(self) -> None:
        """Puts the task on its device. It may replace parameters: no optimizer has them yet."""
        task, runtime = self.task, self.runtime
        self.cleanup.callback(setattr, task, "trainer_gather", None)
        self.cleanup.enter_context(runtime.setting_switches())
        self.refuse_sharded_task()
        set_precision(task, runtime.dtype, runtime.has_float64)
        self.place()
        self.task_metrics = TaskMetrics(task, runtime, self.cleanup)
        self.forward: Callable[..., StepOutput] = task.training_step
        if mode := self.settings.compile:
            task.trainer_progress.keep_tensors_on(runtime.device)
            # Automatic dynamic shapes depend on the batches so far, which resuming changes.
            dynamic = False if self.settings.deterministic else None
            options: Any = {"mode": None if mode is True else mode, "dynamic": dynamic}
            self.forward = torch.compile(self.forward, **options)

    def place(self) -> None:
        extras.notify("before_placing", self.task, self.settings, self.seed)
        self.task.to(self.runtime.device)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Called once they are built."""
        self.refuse_sharded_task()

    def make_scaler(self) -> torch.amp.GradScaler:
        is_needed = self.settings.precision == "16-mixed"
        return torch.amp.GradScaler(self.runtime.device.type, enabled=is_needed)

    # `Updater` calls the following methods, in this order.

    def start_update(self, objective: str | None, window: Window) -> None:
        """Called before a window's first forward pass, while there are no gradients."""
        if isinstance(self.settings.compile, str):
            torch.compiler.cudagraph_mark_step_begin()

    def sync_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """Encloses one forward and backward pass. If enabled, it averages over the ranks."""
        return NO_CONTEXT

    def training_step(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        if micro_batch.batch is None:
            return None
        kwargs = micro_batch.kwargs or {}
        if objective is not None:
            kwargs = {"objective": objective, **kwargs}
        with self.runtime.autocast():
            return self.forward(self.runtime.move(micro_batch.batch), **kwargs)

    def pool_weights(self, weight: Any, is_last: bool) -> Any:
        """The ranks' mean of their losses' `weight` in this window so far. A `Sum` has None.

        Before the window's last batch it may return None, and each rank then goes by its own.
        """
        if not is_last:
            return None
        return 1 if weight is None else weight

    def complete_loss(self, loss: Tensor | None) -> Tensor:
        """What to call `backward` on, also for a skipped batch."""
        if loss is None:
            return torch.zeros((), device=self.runtime.device, requires_grad=True)
        return loss

    def others_have_loss(self) -> bool:
        """For a rank that has skipped all of its window. The host waits for the device."""
        return False

    def total_norm(self, gradients: Iterable[Tensor], order: float = 2.0) -> Tensor:
        return total_norm(gradients, order)

    def clip_gradients(self, parameters: list[Tensor], max_norm: float) -> None:
        norm = self.total_norm(p.grad for p in parameters if p.grad is not None)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)

    # The following methods are called outside an update.

    def check_weights(self) -> None:
        """Called after a start's first update, and before each save."""

    def running_hook(self) -> AbstractContextManager[Any]:
        """Encloses the callbacks' hooks, and the training's `reduce_epoch`."""
        return NO_CONTEXT

    def evaluating(self) -> AbstractContextManager[Any]:
        """Encloses a validation, a test or a prediction. Its exit must not communicate."""
        return NO_CONTEXT

    def run_steps(
        self, step: Callable[[Any], Any], batches: Iterator[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Any]]:
        """Yields each batch with what the step returns for it. The caller must read to the end.

        The batches all have samples, and ranks may have unequal numbers of them.
        """
        for micro_batch in batches:
            yield micro_batch, self.call_step(step, micro_batch.batch)

    def call_step(self, step: Callable[[Any], Any], batch: Any) -> Any:
        with self.runtime.autocast():
            return step(self.runtime.move(batch))

    def run_forward_only(self, batch: Any, objectives: Iterable[str | None]) -> None:
        """Calls `training_step` for each objective, and drops what it returns."""
        for objective in objectives:
            kwargs = {} if objective is None else {"objective": objective}
            batches = [] if batch is None else [MicroBatch(batch, 1, 0)]
            with self.task_metrics.restoring():
                list(self.run_steps(partial(self.task.training_step, **kwargs), iter(batches)))

    def build_lazy_modules(self, first_batch: Callable[[], Any]) -> None:
        """Gives them their shapes by one forward pass, whose other effects are undone."""
        task = self.task
        if not (names := _lazy_names(task)):
            return
        objectives: list[str | None] = [None]
        if "objective" in inspect.signature(task.training_step).parameters:
            returned: Any = task.configure_optimizers()
            entries = returned if isinstance(returned, list | tuple) else [returned]
            objectives = [getattr(each, "objective", None) for each in entries]
        batch, seed = first_batch(), rng.derive(self.seed, "lazy")
        with rng.isolated(seed, self.runtime.device), restoring_state(task):
            self.run_forward_only(batch, objectives)
        if left := _lazy_names(task):
            cause = "The first training step doesn't reach it"
            if batch is None:
                cause = "No batch of data.train can be read before the training"
            raise UsageError(
                f"Can't build the lazy {list_some(left)}. {cause}. Give it its sizes, or call it "
                "once in setup."
            )
        for name in names:  # A lazy BatchNorm had no statistics to go back to.
            if reset := getattr(
                task.get_submodule(name.rpartition(".")[0]), "reset_running_stats", None
            ):
                reset()

    def refuse_sharded_task(self) -> None:
        kinds = {type(part).__name__ for part in self.task.modules()}
        if "FullyShardedDataParallel" in kinds or any(map(is_sharded, self.task.parameters())):
            raise UsageError(
                "The task is sharded already, so the trainer would neither update nor save it "
                "correctly. If it shards itself, leave that to trainer.strategy. If an earlier "
                "fit did, keep that fit's strategy, or load a checkpoint into a new task."
            )


def total_norm(gradients: Iterable[Tensor], order: float = 2.0) -> Tensor:
    """Like torch's, and it also takes sparse gradients."""
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.nn.utils.get_total_norm([each for each in values if each.numel()], order)


def _lazy_names(task: Task) -> list[str]:
    return [name for name, x in (*task.named_parameters(), *task.named_buffers()) if is_lazy(x)]
