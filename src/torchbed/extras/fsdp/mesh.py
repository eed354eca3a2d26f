"""Which ranks divide the weights among them, and which hold the same rows."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from torchbed.engine.runtime import Runtime
from torchbed.utils.errors import UsageError


def ranks_by_node(runtime: Runtime) -> list[list[int]]:
    """One row for each copy of the weights."""
    if not runtime.settings.shard_within_node:
        return [list(range(runtime.world_size))]
    local_ranks = runtime.all_gather_object(runtime.local_rank)
    # A scheduler may deal the ranks to the nodes in blocks or in turns. This fits both.
    columns = [
        [rank for rank, own in enumerate(local_ranks) if own == local_rank]
        for local_rank in sorted(set(local_ranks))
    ]
    if len({len(column) for column in columns}) > 1:
        raise UsageError("trainer.shard_within_node needs the same number of ranks on each node.")
    return [list(row) for row in zip(*columns, strict=True)]


def make_mesh(runtime: Runtime, rows: list[list[int]]) -> DeviceMesh:
    """From groups of its own, since torch's would have the host's backend and another timeout."""

    def own_group(groups: Any) -> Any:
        backend = dist.get_backend(runtime.device_group)
        made = {tuple(ranks): runtime.new_group(backend, ranks) for ranks in groups}
        return next(group for ranks, group in made.items() if runtime.rank in ranks)

    kind, sharding = runtime.device.type, own_group(rows)
    if len(rows) == 1:
        return DeviceMesh.from_group(sharding, kind)
    groups = [own_group(zip(*rows, strict=True)), sharding]
    names = ("replicate", "shard")
    return DeviceMesh.from_group(groups, kind, torch.tensor(rows), mesh_dim_names=names)
