"""One update: for each objective, accumulate the window's gradients, clip, and step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchbed.engine import rng
from torchbed.engine.batches import Part
from torchbed.engine.containers import detached
from torchbed.engine.contracts import Task
from torchbed.engine.metrics import Outcome, read_output
from torchbed.engine.objective import Objective
from torchbed.engine.profiler import Profiler
from torchbed.engine.runtime import NOTHING, Runtime
from torchbed.engine.schedule import Schedule
from torchbed.utils.errors import UsageError


class Updater:
    def __init__(
        self, task: Task, schedules: list[Schedule], runtime: Runtime, profiler: Profiler
    ) -> None:
        self.runtime, self.settings = runtime, runtime.settings
        self.parameters = list(task.parameters())
        self.objectives = [
            Objective(name, [s.optimizer for s in schedules if s.objective == name], task, runtime)
            for name in dict.fromkeys(schedule.objective for schedule in schedules)
        ]
        self.with_closure = {s.objective for s in schedules if s.needs_closure}
        self.takes_turns = len(self.objectives) > 1 or runtime.world_size > 1
        self.scaled = self.settings.precision == "16-mixed"
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=self.scaled)
        self.on_gradients: Callable[[str | None], None] | None = None
        self._forward = profiler.timed("forward", self._run_step)
        self._backward = profiler.timed("backward", Tensor.backward)
        self._step = profiler.timed("optimizer", self._step_optimizers)
        self._refuse_what_cannot_work(task)

    def update(self, window: list[Part], hidden: list[Any]) -> list[Outcome]:
        """Trains on the window, and replaces each batch's entry in `hidden`."""
        if isinstance(self.settings.compile, str):
            torch.compiler.cudagraph_mark_step_begin()
        if self.takes_turns:
            outcomes, incoming = [], hidden.copy()
            for objective in self.objectives:
                with objective.turn(self.parameters):
                    outcomes += self._optimize(objective, window, incoming, hidden)
        else:
            outcomes = self._optimize(self.objectives[0], window, hidden, hidden)
        if self.scaled:
            self.scaler.update()
        return outcomes

    def _optimize(
        self, objective: Objective, window: list[Part], incoming: list[Any], outgoing: list[Any]
    ) -> list[Outcome]:
        if objective.name in self.with_closure:
            outcomes = self._step_with_closure(objective, window, incoming)
        else:
            outcomes = self._accumulate(objective, window, incoming)
            self._clip(objective, notify=True)
            self._step(objective)
        self._clear_gradients()
        for index in range(len(outgoing)):
            if outcomes[index].hidden is not None:
                outgoing[index] = detached(outcomes[index].hidden)
                outcomes[index].hidden = None
        return outcomes

    def _accumulate(
        self, objective: Objective, window: list[Part], hidden: list[Any]
    ) -> list[Outcome]:
        """Leaves the gradient of the weighted mean loss over all batches of all ranks.

        Their total weight is known only after the last forward pass. Earlier batches are divided
        by a guess, which is corrected then.
        """
        outcomes: list[Outcome] = []
        divisor: Any = None
        for index, part in enumerate(window):
            is_last = index == len(window) - 1
            with objective.ddp.no_sync() if objective.ddp and not is_last else NOTHING:
                options = {**objective.options, "hidden": hidden[index]} if hidden else None
                loss, outcome = self._forward(objective, part, options or objective.options)
                outcomes.append(outcome)
                if is_last:
                    guess, divisor = divisor, self._weight_per_rank(window, outcomes)
                    if guess is not None:
                        self._scale_gradients(guess / divisor)
                elif divisor is None:
                    divisor = _at_least(outcome.weight, 1) * len(window)
                if loss is not None:
                    factor = outcome.weight / divisor
                    loss = loss if _is_one(factor) else loss * factor
                    self._backward(self.scaler.scale(loss) if self.scaled else loss)
        if objective.ddp:
            objective.check_reduced()
        return outcomes

    def _run_step(
        self, objective: Objective, part: Part, options: dict[str, Any]
    ) -> tuple[Tensor | None, Outcome]:
        if not part.size:
            return objective.ddp(None) if objective.ddp else None, Outcome({}, 0)
        with self.runtime.autocast():
            output = objective.forward(self.runtime.move(part.batch), **options)
        loss = output if isinstance(output, Tensor) else output and output.get("loss")
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise UsageError(
                "training_step must return a loss with a gradient, or a dict with one as `loss`. "
                "Is it detached, or is every parameter frozen?"
            )
        return loss, read_output(output, part.size, objective.name)

    def _weight_per_rank(self, window: list[Part], outcomes: list[Outcome]) -> Any:
        """DDP takes the mean over ranks, so each divides by its equal share of the total."""
        total: Any = outcomes[0].weight
        for outcome in outcomes[1:]:
            total = total + outcome.weight
        if (ranks := self.runtime.world_size) > 1:
            known = all(part.total for part in window) and not outcomes[0].has_own_weight
            total = sum(part.total or 0 for part in window) if known else self.runtime.sum(total)
            total = total / ranks
        return _at_least(total, 1e-30)

    def _scale_gradients(self, factor: Any) -> None:
        if not _is_one(factor):
            for parameter in self.parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def _clip(self, objective: Objective, notify: bool) -> None:
        limit = self.settings.gradient_clip_val
        if self.scaled and (limit or self.on_gradients):
            for optimizer in objective.optimizers:
                self.scaler.unscale_(optimizer)
        if notify and self.on_gradients:
            self.on_gradients(objective.name)
        if limit:
            torch.nn.utils.clip_grad_norm_(objective.parameters, limit)

    def _step_optimizers(self, objective: Objective, *closure: Any) -> None:
        for optimizer in objective.optimizers:
            if self.scaled:
                self.scaler.step(optimizer)
            else:
                optimizer.step(*closure)

    def _step_with_closure(
        self, objective: Objective, window: list[Part], hidden: list[Any]
    ) -> list[Outcome]:
        """The optimizer branches on the loss, so all ranks and all calls must see one function."""
        randomness = rng.get_state(self.runtime.device)
        first: list[Outcome] = []

        def closure() -> Tensor:
            rng.set_state(randomness, self.runtime.device)
            self._clear_gradients()
            outcomes = self._accumulate(objective, window, hidden)
            self._clip(objective, notify=not first)
            first[:] = first or outcomes
            own = [(float(o.loss), float(o.weight)) for o in outcomes if o.weight]
            pairs = [pair for rank in self.runtime.gather(own) for pair in rank]
            total = sum(weight for _, weight in pairs)
            mean = sum(loss * (weight / total) for loss, weight in pairs)
            return torch.tensor(mean, dtype=torch.float64)

        self._step(objective, closure)
        return first

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:  # zero_grad() costs ten times as much
            parameter.grad = None

    def _refuse_what_cannot_work(self, task: Task) -> None:
        if not any(parameter.requires_grad for parameter in self.parameters):
            raise UsageError("Every parameter is frozen: there is nothing to train.")
        for objective in self.objectives:
            if objective.name in self.with_closure and (self.scaled or objective.optimizers[1:]):
                raise UsageError(
                    f"{type(objective.optimizers[0]).__name__} with a closure works with neither "
                    "trainer.precision=16-mixed nor a second optimizer on its loss."
                )
        signature = inspect.signature(task.training_step)
        try:
            if self.settings.truncated_bptt_steps:
                signature.bind_partial(hidden=None)
        except TypeError:
            raise UsageError(
                f"trainer.truncated_bptt_steps needs a training_step(batch, hidden), which "
                f"{type(task).__name__} lacks. Set it to null."
            ) from None


def _is_one(number: Any) -> bool:
    return not isinstance(number, Tensor) and number == 1


def _at_least(number: Any, floor: float) -> Any:
    return number.clamp(min=floor) if isinstance(number, Tensor) else max(number, floor)
