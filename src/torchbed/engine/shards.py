"""Tensors of which each rank holds some rows, as under FSDP: torch's `DTensor`.

`local`, `whole` and `shard_like` take plain tensors too, so code that uses them runs anywhere.
`torch.distributed.tensor` is imported late, since that takes a second.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's rows, which may be none. Writing to them changes the tensor."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """All rows. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(value: Any, model: Any) -> Any:
    """This rank's rows of a whole tensor, if `model` is sharded and has its shape."""
    is_whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(model) and value.shape == model.shape):
        return value
    shard = torch.empty_like(model, dtype=value.dtype)
    local(shard).copy_(own_rows(value.detach(), model.device_mesh))
    return shard


def of_all_shares(value: Tensor, model: Any) -> Tensor:
    """Stacks the values of the ranks that `model` is divided among. Every rank must call this."""
    from torch.distributed.tensor import DTensor

    return whole(DTensor.from_local(value[None], model.device_mesh, model.placements))


def mesh_of(module: nn.Module) -> Any:
    """The ranks that the module is sharded over, or None. Its last dimension divides the rows."""
    parameters: Any = module.parameters()
    return next((each.device_mesh for each in parameters if is_sharded(each)), None)


def rows_per_rank(tensor: Tensor, mesh: Any) -> int:
    """The last ranks get fewer, or none."""
    return math.ceil(len(tensor) / mesh.shape[-1])


def own_rows(tensor: Tensor, mesh: Any) -> Tensor:
    count, index = rows_per_rank(tensor, mesh), mesh.get_coordinate()[-1]
    return tensor[index * count : (index + 1) * count]


def placements(mesh: Any, by_rows: bool = True) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard

    return *[Replicate()] * (mesh.ndim - 1), Shard(0) if by_rows else Replicate()
