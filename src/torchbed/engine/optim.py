"""Asks the task for its optimizers, checks them, and groups them by the loss that they minimise."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torchbed.engine.modules import sparse_parameters
from torchbed.engine.shards import local
from torchbed.engine.strategy import Strategy
from torchbed.engine.task import Optimization
from torchbed.utils.errors import UsageError, say_once, warn_once
from torchbed.utils.hints import Positive, check_value
from torchbed.utils.text import list_some


class Objective:
    """One of the task's losses, with the optimizers that minimise it."""

    def __init__(self, own: list[Optimization], task: nn.Module, freezes_others: bool) -> None:
        self.name, self.every = own[0].objective, own[0].every
        self.optimizers = [each.optimizer for each in own]
        self.needs_closure = any(map(needs_closure, self.optimizers))
        # Such an optimizer, like SAM, starts its step from the gradients. LBFGS starts with none.
        self.needs_gradients = any(getattr(x, "needs_closure", False) for x in self.optimizers)
        self.needing_dense_gradients = _needing_dense_gradients(task, self.optimizers)
        optimized = set(self.parameters())
        self.other_parameters: list[Tensor] = [
            each for each in task.parameters() if each not in optimized
        ]
        # The first step shows whether an optimizer that isn't torch's asks for a closure.
        steps = [inspect.unwrap(each.step) for each in self.optimizers]
        self.may_ask = not all(str(step.__module__).startswith("torch.") for step in steps)
        self._to_freeze = self.other_parameters if freezes_others else []

    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizers)

    def freeze_others(self) -> Sequence[Tensor]:
        """Freezes the parameters that this objective doesn't train, and returns them."""
        if not self._to_freeze:
            return ()
        return [each.requires_grad_(False) for each in self._to_freeze if each.requires_grad]


def make_optimizations(strategy: Strategy) -> list[Optimization]:
    """Calls the task's `configure_optimizers`, and refuses what the trainer can't do right."""
    task = strategy.task
    returned = task.configure_optimizers()
    entries: Any = returned if isinstance(returned, Sequence) else [returned]
    found = [each if isinstance(each, Optimization) else Optimization(each) for each in entries]
    # Some wrappers of an optimizer are no `Optimizer` themselves.
    if not found or not all(hasattr(each.optimizer, "param_groups") for each in found):
        raise UsageError(
            "configure_optimizers must return an optimizer, an Optimization(optimizer, scheduler), "
            "or a list of these."
        )
    for each in found:
        _check_turns(each, [other for other in found if other.objective == each.objective])
        _adapt_fused(each.optimizer)
    task.check_optimizers(found)
    optimizers = [each.optimizer for each in found]
    strategy.check_optimizers(optimizers)
    optimized = parameters_of(optimizers)
    _check_parameters(task, optimized, strategy.runtime.world_size)
    task.keep_eval_parts(set(optimized))
    if task.eval_parts:
        say_once(f"Kept in eval mode, with nothing to train: {list_some(list(task.eval_parts))}.")
    return found


def make_objectives(optimizations: list[Optimization], strategy: Strategy) -> list[Objective]:
    """The task's losses, in the order of their turns."""
    names = dict.fromkeys(each.objective for each in optimizations)
    # DDP needs the freezing with one loss too, or it waits for parameters that no optimizer has.
    freezes = len(names) > 1 or strategy.runtime.world_size > 1
    objectives = [
        Objective([x for x in optimizations if x.objective == name], strategy.task, freezes)
        for name in names
    ]
    for each in filter(lambda objective: objective.needs_closure, objectives):
        check_closure(each, strategy)
        # LBFGS can't flatten channels-last weights.
        for parameter in [] if each.needs_gradients else each.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return objectives


def check_closure(objective: Objective, strategy: Strategy) -> None:
    strategy.check_optimizers(objective.optimizers)
    if strategy.settings.precision == "16-mixed" or len(objective.optimizers) > 1:
        raise UsageError(
            f"{type(objective.optimizers[0]).__name__} with a closure works with neither "
            "trainer.precision=16-mixed nor a second optimizer on its loss."
        )


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or getattr(optimizer, "needs_closure", False)


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Those that it wraps and whose state isn't its own, such as SAM's `base_optimizer`."""
    return {
        name: inner
        for name, inner in vars(optimizer).items()
        if isinstance(inner, Optimizer) and inner.state is not optimizer.state
    }


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [x for each in optimizers for group in each.param_groups for x in group["params"]]


def scale_gradients(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)


def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any], dtypes: Any) -> None:
    """Loads the state exactly as it was. `dtypes` names those of the weights at the save.

    torch casts all state to the weights' dtype: also integers, the float32 state of bf16 weights,
    and the scalar factors of NAdam and ASGD. Only what had the weights' dtype should follow it.
    """
    try:
        optimizer.load_state_dict(saved)
    except ValueError:
        raise UsageError(
            "The optimizer's parameter groups differ from the checkpoint's. Keep their "
            "settings, or start a new run with weights_path=..."
        ) from None
    tensors = [
        (index, parameter, name, value)
        for index, parameter in enumerate(parameters_of([optimizer]))
        for name, value in saved["state"].get(index, {}).items()
        if isinstance(value, Tensor) and name != "step"
    ]
    factors = {name for _, own, name, value in tensors if value.ndim == 0 and own.ndim > 0}
    for index, parameter, name, value in tensors:
        was_alike = str(value.dtype) == dtypes[index] if dtypes else _is_alike(value, parameter)
        dtype = parameter.dtype if was_alike and name not in factors else value.dtype
        value = value.to(parameter.device, dtype)
        is_dense = value.layout == torch.strided and value.shape == parameter.shape
        if is_dense and value.stride() != parameter.stride():  # Fused kernels need one layout.
            value = torch.empty_like(parameter, dtype=dtype).copy_(value)
        optimizer.state[parameter][name] = value


def _is_alike(value: Tensor, parameter: Tensor) -> bool:
    return value.is_complex() if parameter.is_complex() else value.is_floating_point()


def _check_parameters(task: nn.Module, optimized: list[Tensor], world_size: int) -> None:
    if not any(parameter.requires_grad for parameter in task.parameters()):
        raise UsageError("Every parameter is frozen: there is nothing to train.")
    known = {id(each) for each in task.parameters()}
    if world_size == 1:  # There, it is enough that a tensor is saved.
        known |= {id(each) for each in task.state_dict(keep_vars=True).values()}
    for tensor in optimized:
        if id(tensor) not in known:
            raise UsageError(
                f"An optimizer has a tensor shaped {tuple(tensor.shape)} that is no parameter of "
                "the task, so it would be neither saved nor synchronised. Make it an nn.Parameter "
                "of the task, and keep modules in an nn.ModuleList in place of a list."
            )
        if tensor.requires_grad and tensor.dtype in (torch.bfloat16, torch.float16):
            warn_once(
                f"Some weights train in {str(tensor.dtype).removeprefix('torch.')}, where small "
                "updates are rounded away, so many may never move. Call .float() on the network, "
                "and for speed set trainer.precision=bf16-mixed."
            )


def _check_turns(own: Optimization, same_loss: list[Optimization]) -> None:
    check_value("Optimization's every", own.every, Positive)
    check_value("Optimization's interval", own.interval, Literal["auto", "step", "epoch"])
    if (times := sum(other.optimizer is own.optimizer for other in same_loss)) > 1:
        raise UsageError(
            f"configure_optimizers lists one optimizer {times} times, which would step on one "
            f"gradient {times} times. List it once, and give the other objective every={times}."
        )
    if any(other.every != own.every for other in same_loss):
        raise UsageError("Optimizers of one objective need the same `every`. Name two objectives.")
    if own.every > 1 and own.objective is None:
        raise UsageError(
            f"every={own.every} is for one of several objectives. For a larger batch, set "
            "trainer.accumulate_grad_batches."
        )


def _adapt_fused(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("fused") and any(parameter.is_complex() for parameter in group["params"]):
            group["fused"] = False  # Those kernels take real numbers only.
        # Fused SGD fails when some buffers start late: after unfreezing or a skipped step.
        is_fused_sgd = isinstance(optimizer, SGD) and group["fused"]
        if is_fused_sgd and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _needing_dense_gradients(task: nn.Module, optimizers: list[Optimizer]) -> list[Tensor]:
    """The parameters with sparse gradients whose optimizer, one of torch's, would refuse those."""
    sparse, found = sparse_parameters(task), []
    for optimizer in optimizers:
        if not type(optimizer).__module__.startswith("torch.") or isinstance(optimizer, SparseAdam):
            continue
        for group in optimizer.param_groups:
            is_plain = not (group.get("fused") or group.get("weight_decay"))
            if not (isinstance(optimizer, SGD | Adagrad) and is_plain):
                found += [parameter for parameter in group["params"] if parameter in sparse]
    return found
