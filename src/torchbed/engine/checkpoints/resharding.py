"""Fits a part's saved state to a sharded task, whatever wrote the checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchbed.engine.checkpoints.sharded import fetch
from torchbed.engine.containers import map_leaves
from torchbed.engine.shards import is_sharded, shard_like


def fetch_own(state: Any, mesh: Any, parameters: Mapping[Any, Tensor]) -> Any:
    """Reads this rank's share into memory.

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

    return own_tree(fetch(state, mesh), None)
