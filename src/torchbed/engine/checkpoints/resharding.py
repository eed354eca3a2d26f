"""Fits a part's state to a sharded task, whatever wrote the checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torchbed.engine.checkpoints.sharded import fetch
from torchbed.engine.containers import leaves, map_leaves
from torchbed.engine.ranks import Ranks
from torchbed.engine.shards import is_sharded, local, shard_like
from torchbed.utils.errors import UsageError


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


def refuse_plain_rows(states: Mapping[str, Any], task: nn.Module, ranks: Ranks) -> None:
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
