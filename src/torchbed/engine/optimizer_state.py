"""Loads an optimizer's state exactly as it was, which `load_state_dict` alone doesn't."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.utils.errors import UsageError


def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    try:
        optimizer.load_state_dict(saved)
    except ValueError:
        raise UsageError(
            "The optimizer's parameter groups differ from the checkpoint's. Keep their "
            "settings, or start a new run with weights_path=..."
        ) from None
    _restore_scalars(optimizer, saved)
    _match_memory_layouts(optimizer)


def _restore_scalars(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch casts all state to the weights' dtype, also the float32 factors of NAdam and ASGD."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    states = [(p, saved["state"].get(index, {})) for index, p in enumerate(parameters)]
    scalars = {
        name
        for parameter, values in states
        for name, value in values.items()
        if isinstance(value, Tensor) and value.ndim == 0 < parameter.ndim and name != "step"
    }
    for parameter, values in states:
        for name in scalars.intersection(values):
            optimizer.state[parameter][name] = values[name].to(parameter.device)


def _match_memory_layouts(optimizer: Optimizer) -> None:
    """Fused kernels assume that the state is laid out like its parameter."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            if isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape:
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
