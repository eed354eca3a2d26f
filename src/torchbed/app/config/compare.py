"""Compares a stored config with the present one."""

import copy
from typing import Any

from torchbed.app.config.graph import graph_nodes
from torchbed.app.config.masking import may_be_equal
from torchbed.app.config.paths import rebase
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config, absolute, normalised
from torchbed.utils.nested import flatten, lookup, nodes

Differences = dict[str, tuple[Any, Any]]  # each key's old and new value


def differences(old: Config, new: Config) -> Differences:
    """Only `new` has its targets imported, so `old` need not be trusted."""
    before, after = map(flatten, with_same_keys(old, new))
    data_dirs = lookup(old, "paths.data_dir"), lookup(new, "paths.data_dir")
    roles, found = Roles(new), {}
    for key in before | after:
        pair = before.get(key), after.get(key)
        is_same = _is_same_value(*pair, key, roles) or _is_same_path(*pair, *data_dirs)
        if not (is_same or may_be_equal(*pair)):
            found[key] = pair
    return found


def with_same_keys(old: Config, new: Config) -> tuple[Config, Config]:
    """Copies in which an argument that only one has stands at its default in the other.

    That keeps a run the same experiment when a later version adds a key.
    """
    old, new = copy.deepcopy((old, new))
    roles, old_nodes = Roles(new), dict(nodes(old))
    for key, node in list(graph_nodes(new)):
        other = old_nodes.get(key, {})
        if other.get("_target_") == node.get("_target_") and (lone := other.keys() ^ node.keys()):
            for name, default in roles.defaults(node).items():
                if name in lone:
                    node.setdefault(name, default)
                    other.setdefault(name, default)
    return old, new


def _is_same_value(old: Any, new: Any, key: str, roles: Roles) -> bool:
    """Not by `==`: a limit of 1 is one batch, and 1.0 is all of them."""
    # Only an unclear case asks for the hint, since that imports the target.
    is_float = old == new and repr(old) != repr(new) and roles.is_float(key)
    return repr(normalised(old, is_float)) == repr(normalised(new, is_float))


def _is_same_path(old: Any, new: Any, old_data_dir: str | None, new_data_dir: str | None) -> bool:
    """A moved data folder is no difference, and nor is a path that became absolute."""
    if not (isinstance(old, str) and isinstance(new, str)):
        return False
    is_moved = rebase(old, old_data_dir, new_data_dir) == new
    return is_moved or old == absolute(new) or new == absolute(old)
