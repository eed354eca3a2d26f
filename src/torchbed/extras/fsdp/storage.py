"""Saving and loading under FSDP: each rank writes its rows, and reads them from either format."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchbed.engine.checkpoints import Checkpoint, Storage, read
from torchbed.engine.containers import leaves, map_leaves
from torchbed.engine.distributed import Ranks
from torchbed.engine.runtime import Runtime
from torchbed.engine.shards import is_sharded, local
from torchbed.engine.states import unpack_numpy
from torchbed.extras.fsdp import checkpoint_format, shard_folders
from torchbed.extras.fsdp.sharded_task import ShardedTask
from torchbed.extras.fsdp.tensors import shard_like
from torchbed.utils.errors import UsageError
from torchbed.utils.links import own_folder


class ShardedStorage(Storage):
    version = checkpoint_format.FORMAT_VERSION

    def __init__(self, runtime: Runtime, sharded: ShardedTask) -> None:
        super().__init__(runtime)
        self.runtime, self.task, self.mesh, self.writes = runtime, sharded.task, sharded.mesh, True

    def check_folder(self, folder: Path, marker: Path | None) -> None:
        # The ranks write through a group of their own, which a thread can use meanwhile.
        self._group = self.runtime.new_group("gloo")
        checkpoints, marker = self.ranks.broadcast_object((folder, marker or folder))
        is_seen = False
        with suppress(OSError):
            if self.ranks.is_main:
                own_folder(checkpoints / "shards", keep="*")
            checkpoints.mkdir(exist_ok=True)  # NFS may remember that it wasn't there
            is_seen = checkpoints == folder and marker in checkpoints.iterdir()
        if self.ranks.all_reduce_max(not is_seen)[0]:
            raise UsageError(
                f"Not every rank sees {checkpoints}, where each must write its share. Put the "
                "run's folder on a file system that all nodes share."
            )

    def check_state(self, state: Mapping[str, Any]) -> None:
        _refuse_plain_rows(state, self.task, self.ranks)

    def writer(self, checkpoint: Checkpoint, path: Path) -> Callable[[], None]:
        name = shard_folders.new_name()
        if self.ranks.is_main:  # A kill may leave the shards without an index.
            shard_folders.mark(path, name)
        name = self.ranks.broadcast_object(name)
        return partial(checkpoint_format.write, checkpoint, path, name, self._group)

    def read(self, path: Path) -> Checkpoint:
        return read(path, lazily=True)

    def fetch(self, state: Any, parameters: Mapping[Any, Tensor] | None = None) -> Any:
        state = unpack_numpy(checkpoint_format.fetch(state, self.mesh))
        return state if parameters is None else _own_share(state, parameters)

    def read_weights(self, path: Path) -> dict[str, Any]:
        return self.fetch(self.read(path)["state_dict"])


def _own_share(state: Any, parameters: Mapping[Any, Tensor]) -> Any:
    """Copies this rank's share into memory.

    Format 1 doesn't say what to shard. So a tensor is sharded if it has a parameter's shape and
    lies under its key in `parameters`: its name, or its number in an optimizer.
    """

    def own_tree(tree: Any, parameter: Tensor | None) -> Any:
        return map_leaves(lambda x: own_node(x, parameter), tree, lambda x: isinstance(x, dict))

    def own_node(node: Any, parameter: Tensor | None) -> Any:
        if isinstance(node, dict):
            result = node.copy()
            for key, item in node.items():
                result[key] = own_tree(item, parameters.get(key, parameter))
            return result
        if not isinstance(node, Tensor) or is_sharded(node):
            return node
        shard = shard_like(node, parameter)
        return node.clone() if shard is node else shard

    return own_tree(state, None)


def _refuse_plain_rows(states: Mapping[str, Any], task: nn.Module, ranks: Ranks) -> None:
    """A plain tensor is saved from the main rank, so every rank would continue with its rows."""
    shapes = {local(x).shape for x in task.parameters() if is_sharded(x) and x.ndim > 1}
    sums = {
        (name, index): repr(x.detach().abs().sum().item())  # as text, NaN equals NaN
        for name, state in states.items()
        if name.startswith(("callback/", "optimizer/"))
        for index, x in enumerate(leaves(state))
        if isinstance(x, Tensor) and not is_sharded(x) and x.shape in shapes
    }
    main, *others = ranks.all_gather_object(sums)
    for place, value in main.items():
        if any(other.get(place, value) != value for other in others):
            raise UsageError(
                f"The state_dict of {place[0]} holds each rank's rows as plain tensors, "
                "which can't be saved. Keep the sharded tensors, and use local() only to compute."
            )
