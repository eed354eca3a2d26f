"""Which rows of a tensor a rank holds. The last dimension of a mesh divides them."""

import math
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.shards import is_sharded, local


def own_rows(tensor: Tensor, mesh: Any) -> Tensor:
    """The last ranks get fewer, or none."""
    count, index = math.ceil(len(tensor) / mesh.shape[-1]), mesh.get_coordinate()[-1]
    return tensor[index * count : (index + 1) * count]


def shard_like(value: Any, model: Any) -> Any:
    """This rank's rows of a whole tensor, if `model` is sharded and has its shape."""
    is_whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (is_whole and is_sharded(model) and value.shape == model.shape):
        return value
    shard = torch.empty_like(model, dtype=value.dtype)
    local(shard).copy_(own_rows(value.detach(), model.device_mesh))
    return shard


def placements(mesh: Any, by_rows: bool = True) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard  # A run that doesn't shard is spared it.

    return *[Replicate()] * (mesh.ndim - 1), Shard(0) if by_rows else Replicate()
