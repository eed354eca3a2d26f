"""The dtypes of a task's weights."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchbed.utils.errors import say_once

log = logging.getLogger(__name__)


def in_64_bits(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def in_32_bits(dtype: torch.dtype) -> torch.dtype:
    return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)


def to_32_bits(module: nn.Module) -> None:
    """For a device without float64. Unlike `float()`, this leaves 16-bit weights as they are."""
    for tensor in (*module.parameters(), *module.buffers()):
        if (dtype := in_32_bits(tensor.dtype)) != tensor.dtype:
            say_once("This device has no 64-bit floats, so the task's tensors are in 32 bits.")
            tensor.data = tensor.data.to(dtype)


def to_64_bits(module: nn.Module) -> None:
    """`module.to(float64)` drops imaginary parts, and `double()` leaves them in 32 bits."""
    module.double()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_complex():
            tensor.data = tensor.data.to(torch.complex128)


def warn_of_16_bit_weights(parameters: Iterable[Tensor]) -> None:
    dtypes = {parameter.dtype for parameter in parameters if parameter.requires_grad}
    for dtype in dtypes & {torch.bfloat16, torch.float16}:
        log.warning(
            "Some weights train in %s, where small updates are rounded away, so many may never "
            "move. Call .float() on the network, and for speed set trainer.precision=bf16-mixed.",
            str(dtype).removeprefix("torch."),
        )
