"""One update: zero the gradients, forward, backward, clip, step."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbed.engine import rng
from torchbed.engine.batches import MicroBatch, Window
from torchbed.engine.hooks import Hooks
from torchbed.engine.metrics import StepResult, loss_of, read_output
from torchbed.engine.optim import Objective, check_closure, make_objectives, scale_gradients
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Optimization, StepOutput
from torchbed.utils.errors import UsageError


class Updater:
    def __init__(self, optimizations: list[Optimization], strategy: Strategy, hooks: Hooks) -> None:
        self.strategy, self.hooks, self.context = strategy, hooks, hooks.context
        self.runtime, self.settings = strategy.runtime, strategy.settings
        # An objective is one loss with its optimizers. Most tasks have one, and a GAN has two.
        self.objectives = make_objectives(optimizations, strategy)
        self.optimizers = [each.optimizer for each in optimizations]
        self.parameters = list(strategy.task.parameters())
        self.scaler = strategy.make_scaler()
        self.scales_loss = self.scaler.is_enabled()  # It does so in 16-mixed only.
        self.has_scaled_gradients = False  # whether this update has left any for the scaler

    def update(self, window: Window) -> list[StepResult]:
        """Trains each objective on the window, and returns this rank's values for each batch."""
        self.context.skipped = True  # It stays so unless an optimizer steps.
        results = []
        for objective in self.objectives:
            if self.context.progress.step % objective.every == 0:
                frozen = objective.freeze_others()
                try:
                    results += self.train_objective(objective, window)
                finally:
                    for parameter in frozen:
                        parameter.requires_grad_(True)
        if self.has_scaled_gradients:
            self.has_scaled_gradients = False
            self.scaler.update()
        return results

    def train_objective(self, objective: Objective, window: Window) -> list[StepResult]:
        if objective.needs_closure and not objective.needs_gradients:
            return self.step_with_closure(objective, window)
        results, has_loss = self.compute_gradients(objective, window)
        if has_loss:  # If every batch was skipped, not even momentum may move a weight.
            self.unscale_gradients(objective)
            self.call_on_gradients(objective)
            self.clip_gradients(objective)
            if objective.needs_closure or objective.may_ask:
                self.step_from_gradients(objective, window)
            else:
                self.step(objective)
            self.context.skipped = False
        return results

    def compute_gradients(
        self, objective: Objective, window: Window
    ) -> tuple[list[StepResult], bool]:
        """Fills `.grad` with the gradient of the window's mean loss, the same on all ranks.

        It returns each batch's values, and whether any rank had a loss.
        """
        strategy, results, has_loss = self.strategy, [], False
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for parameter in objective.other_parameters:  # No optimizer of this objective has them.
            parameter.grad = None
        strategy.start_update(objective.name, window)
        weighting = LossWeighting(strategy, self.parameters, len(window))
        for number, micro_batch in enumerate(window, 1):
            with strategy.sync_gradients(number == len(window)):
                output = self.forward(micro_batch, objective.name)
                result = read_output(output, micro_batch, strategy.task_metrics, objective.name)
                loss = None if output is None else loss_of(output)
                has_loss = has_loss or loss is not None
                weighted = weighting.weigh(loss, result.weight)
                # A rank without a loss still has to join the others' backward pass.
                self.backward(strategy.complete_loss(weighted))
            results.append(result)
        for parameter in objective.needing_dense_gradients:  # Their optimizer needs that.
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        return results, has_loss or strategy.others_have_loss()

    def forward(self, micro_batch: MicroBatch, objective: str | None) -> StepOutput:
        """Moves the batch to the device, and calls the task's `training_step` on it."""
        return self.strategy.training_step(micro_batch, objective)

    def backward(self, loss: Tensor) -> None:
        (self.scaler.scale(loss) if self.scales_loss else loss).backward()

    def unscale_gradients(self, objective: Objective) -> None:
        """Undoes the loss scaling of 16-mixed."""
        if not self.scales_loss:
            return
        self.has_scaled_gradients = True
        # `unscale_` refuses float16 weights, whose gradients a fused optimizer unscales in its
        # step. That will do if nothing reads them earlier, so add any new reader here.
        are_read = self.hooks.listeners["on_gradients"] or self.settings.gradient_clip_val
        if are_read or all(each.dtype != torch.float16 for each in objective.parameters()):
            for optimizer in objective.optimizers:
                self.scaler.unscale_(optimizer)

    def call_on_gradients(self, objective: Objective) -> None:
        if self.hooks.listeners["on_gradients"]:
            self.context.objective = objective.name
            self.hooks.call("on_gradients")

    def clip_gradients(self, objective: Objective) -> None:
        if max_norm := self.settings.gradient_clip_val:
            self.strategy.clip_gradients(objective.parameters(), max_norm)

    def step(self, objective: Objective, *closure: Any) -> None:
        for optimizer in objective.optimizers:
            if self.scales_loss:
                self.scaler.step(optimizer)  # It leaves out the step if a gradient overflowed.
            else:
                optimizer.step(*closure)

    def step_from_gradients(self, objective: Objective, window: Window) -> None:
        """For an optimizer that moves the weights and then asks for new gradients, as SAM does."""

        def closure() -> Tensor:
            results = self._compute_again(objective, window)
            self.call_on_gradients(objective)
            self.clip_gradients(objective)
            return self._mean_loss(results)

        if objective.needs_closure or self._asks_for_closure(objective):
            self.step(objective, closure)

    def _asks_for_closure(self, objective: Objective) -> bool:
        """Makes a plain step. All optimizers take a closure, so only an error tells of the need."""
        objective.may_ask = False
        weights = [each.detach() for each in objective.parameters()]
        norm = self.strategy.total_norm(weights)
        try:
            self.step(objective)
        except Exception as error:
            if "closure" not in str(error).lower():
                raise
            if self.strategy.total_norm(weights) != norm:
                raise UsageError(
                    "The optimizer moved the weights, and then asked for a closure. Give it the "
                    "attribute needs_closure = True."
                ) from error
            vars(objective.optimizers[0])["needs_closure"] = True
            objective.needs_closure = objective.needs_gradients = True
            check_closure(objective, self.strategy)
        return objective.needs_closure

    def step_with_closure(self, objective: Objective, window: Window) -> list[StepResult]:
        """For an optimizer that computes the loss several times in a step, as LBFGS does.

        LBFGS decides by the loss's value. So each call starts from the same random state, and
        returns the mean over all ranks.
        """
        randomness = rng.get_state(self.runtime.device)
        first_results: list[StepResult] = []

        def closure() -> Tensor:
            rng.set_state(randomness, self.runtime.device)
            if first_results:
                results = self._compute_again(objective, window)
            else:
                results, has_loss = self.compute_gradients(objective, window)
                first_results.extend(results)
                if not has_loss:
                    raise _AllSkipped
                self.unscale_gradients(objective)
                self.call_on_gradients(objective)
            self.clip_gradients(objective)
            return self._mean_loss(results)

        try:
            self.step(objective, closure)
            self.context.skipped = False
        except _AllSkipped:
            pass
        return first_results

    def _compute_again(self, objective: Objective, window: Window) -> list[StepResult]:
        # The task's metrics count each batch once.
        with self.strategy.task_metrics.restoring(), torch.enable_grad():
            results, has_loss = self.compute_gradients(objective, window)
        if not has_loss:
            raise UsageError(
                "training_step skipped a batch that the optimizer was evaluating again. "
                "Skip by what the batch holds, not by the loss."
            )
        return results

    def _mean_loss(self, results: list[StepResult]) -> Tensor:
        own = [(x.loss, x.weight) for x in map(StepResult.on_host, results) if x.weight != 0]
        pairs = [pair for of_rank in self.runtime.all_gather_object(own) for pair in of_rank]
        total = sum(weight or 0 for _, weight in pairs)
        mean = sum(loss if weight is None else loss * (weight / total) for loss, weight in pairs)
        return torch.tensor(mean, dtype=torch.float64)


class _AllSkipped(Exception):
    """Leaves the optimizer's step from within its closure."""


class LossWeighting:
    """Scales each batch's loss, so that a window on any number of ranks equals one large batch.

    The factor is the batch's weight over a divisor. That is the window's weight on all ranks,
    divided by the number of ranks, since DDP averages. For one batch on one rank the factor is 1.

    The divisor is known only after the last forward pass. So earlier batches use an estimate, and
    the gradients that they have left are rescaled when it changes.
    """

    def __init__(self, strategy: Strategy, parameters: list[nn.Parameter], batches: int) -> None:
        self.strategy, self.parameters, self.batches = strategy, parameters, batches
        self.seen = 0  # the batches so far
        self.total: Any = 0  # This rank's weight so far. It is None if the loss is a `Sum`.
        self.divisor: Any = None

    def weigh(self, loss: Tensor | None, weight: Any) -> Tensor | None:
        """Call it after each forward pass, also for a skipped batch, whose loss is None."""
        self.seen += 1
        is_sum, is_last = weight is None or self.total is None, self.seen == self.batches
        self.total = None if is_sum else self.total + weight
        per_rank = self.strategy.pool_weights(self.total, is_last)
        if is_last:  # The divisor is exact now.
            self._divide_by(_at_least(per_rank, 1e-30))
        elif per_rank is not None:  # The ranks exchange gradients, so they share one estimate.
            self._divide_by(_at_least(per_rank, 1) * self.batches / self.seen)
        elif loss is not None and self.divisor is None:  # The first loss gives the estimate.
            self._divide_by(1 if is_sum else _at_least(weight, 1) * self.batches)
        if loss is None:
            return None
        share = (1 if is_sum else weight) / self.divisor
        return loss if _is_one(share) else loss * share

    def _divide_by(self, divisor: Any) -> None:
        if self.divisor is not None and not _is_one(factor := self.divisor / divisor):
            scale_gradients(self.parameters, factor)
        self.divisor = divisor


def _is_one(number: Any) -> bool:
    """False for any tensor, since reading it would make the host wait for the device."""
    return type(number) is float and number == 1


def _at_least(number: Any, floor: float) -> Any:
    return number.clamp(min=floor) if type(number) is Tensor else max(number, floor)
