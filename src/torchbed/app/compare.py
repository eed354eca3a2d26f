"""Compares a stored config with the present one."""

import copy
import sys
from typing import Any

from torchbed.app.compose import absolute
from torchbed.app.graph import graph_nodes
from torchbed.app.masking import may_be_equal
from torchbed.app.paths import rebase
from torchbed.app.roles import Roles
from torchbed.utils.nested import Config, flatten, lookup, nodes

Differences = dict[str, tuple[Any, Any]]  # each key's old and new value


def differences(old: Config, new: Config) -> Differences:
    """Only `new` has its targets imported, so `old` need not be trusted."""
    before, after = map(flatten, with_same_keys(old, new))
    data_dirs = lookup(old, "paths.data_dir"), lookup(new, "paths.data_dir")
    roles, found = Roles(new), {}
    for key in before | after:
        was, now = pair = before.get(key), after.get(key)
        # A limit of 1 is one batch, and 1.0 is all of them. Asking for the hint imports the target.
        is_float = was == now and repr(was) != repr(now) and roles.is_float(key)
        is_same = repr(normalised(was, is_float)) == repr(normalised(now, is_float))
        if not (is_same or _is_same_path(*pair, *data_dirs) or may_be_equal(*pair)):
            found[key] = pair
    return found


def with_same_keys(old: Config, new: Config) -> tuple[Config, Config]:
    """Returns copies in which an argument that only one has stands at its default in the other.

    That keeps a run the same experiment when a later version adds a key.
    """
    old, new = copy.deepcopy((old, new))
    roles, old_nodes = Roles(new), dict(nodes(old))
    for key, node in list(graph_nodes(new)):
        other = old_nodes.get(key, {})
        if other.get("_target_") == node.get("_target_") and (lone := other.keys() ^ node.keys()):
            for name, default in roles.defaults(key).items():
                if name in lone:
                    node.setdefault(name, default)
                    other.setdefault(name, default)
    return old, new


def normalised(value: Any, is_float: bool) -> Any:
    """Gives values that mean the same one `repr`. 1 and 1.0 differ, unless the key `is_float`."""
    if isinstance(value, list | tuple):
        return [normalised(each, is_float) for each in value]
    if isinstance(value, dict):
        return {name: normalised(value[name], is_float) for name in sorted(value, key=str)}
    is_whole = type(value) is int and abs(value) < sys.float_info.max
    return float(value) if is_whole and (is_float or value == 0) else value


def _is_same_path(old: Any, new: Any, old_data_dir: str | None, new_data_dir: str | None) -> bool:
    """A moved data folder is no difference, and nor is a path that became absolute."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    is_moved = rebase(old, old_data_dir, new_data_dir) == new
    return is_moved or old == absolute(new) or new == absolute(old)
