"""Measuring and scaling gradients, also sparse ones."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torchbed.engine.shards import local


def total_norm(gradients: Iterable[Tensor], order: float = 2.0) -> Tensor:
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.nn.utils.get_total_norm([each for each in values if each.numel()], order)


def scale_gradients(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)


def sparse_parameters(module: nn.Module) -> set[Tensor]:
    """Those that get sparse gradients."""
    tables = [part for part in module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag)]
    return {parameter for table in tables if table.sparse for parameter in table.parameters()}


def needing_dense(module: nn.Module, optimizers: list[Optimizer]) -> list[Tensor]:
    """The parameters with sparse gradients whose optimizer, one of torch's, would refuse those."""
    sparse, found = sparse_parameters(module), []
    for optimizer in optimizers:
        if not type(optimizer).__module__.startswith("torch.") or isinstance(optimizer, SparseAdam):
            continue
        for group in optimizer.param_groups:
            is_plain = not (group.get("fused") or group.get("weight_decay"))
            if not (isinstance(optimizer, SGD | Adagrad) and is_plain):
                found += [parameter for parameter in group["params"] if parameter in sparse]
    return found


def make_dense(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense()
