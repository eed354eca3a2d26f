"""For code that may see sharded weights, of which each rank holds some rows: torch's `DTensor`.

`local` and `whole` take plain tensors too, so a callback that uses them runs under any strategy.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


def is_sharded(value: Any) -> bool:
    """Not by its class, since importing that takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, which may be none. Writing to them changes the tensor."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


@wrap_torch_function(lambda tensor: (tensor,))  # A strategy can then check that all ranks call it.
def whole(tensor: Any) -> Tensor:
    """All rows. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
