"""Saves and loads an optimizer's state exactly as it was, which torch's methods alone don't."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchbed.engine.optim.optimizers import parameters_of
from torchbed.utils.errors import UsageError


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    dtypes = [str(parameter.dtype) for parameter in parameters_of([optimizer])]
    return {"optimizer": optimizer.state_dict(), "dtypes": dtypes}


def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    try:
        optimizer.load_state_dict(saved["optimizer"])
    except ValueError:
        raise UsageError(
            "The optimizer's parameter groups differ from the checkpoint's. Keep their "
            "settings, or start a new run with weights_path=..."
        ) from None
    _restore_dtypes(optimizer, saved["optimizer"]["state"], saved["dtypes"])
    _match_memory_layouts(optimizer)


def _restore_dtypes(optimizer: Optimizer, saved: dict[int, Any], dtypes: list[str] | None) -> None:
    """torch casts all state to the weights' dtype: also integers, the float32 state of bf16
    weights, and the factors of NAdam and ASGD. Only what had the weights' dtype should follow it.
    """
    parameters = parameters_of([optimizer])
    factors = {
        name
        for index, parameter in enumerate(parameters)
        for name, value in saved.get(index, {}).items()
        if isinstance(value, Tensor) and value.ndim == 0 < parameter.ndim
    }
    for index, parameter in enumerate(parameters):
        for name, value in saved.get(index, {}).items():
            if not isinstance(value, Tensor) or name == "step":
                continue
            if name in factors or (dtypes and str(value.dtype) != dtypes[index]):
                optimizer.state[parameter][name] = value.to(parameter.device)
            else:
                optimizer.state[parameter][name] = value.to(
                    parameter.device, _follow(value, parameter)
                )


def _follow(value: Tensor, parameter: Tensor) -> torch.dtype:
    is_alike = value.is_complex() == parameter.is_complex()
    is_real_or_complex = value.is_floating_point() or value.is_complex()
    return parameter.dtype if is_alike and is_real_or_complex else value.dtype


def _match_memory_layouts(optimizer: Optimizer) -> None:
    """Fused kernels assume that the state is laid out like its parameter."""
    for parameter, values in optimizer.state.items():
        for name, value in values.items():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            is_alike = is_dense and value.ndim and value.shape == parameter.shape
            if is_alike and value.stride() != parameter.stride():
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
