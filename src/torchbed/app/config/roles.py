"""The role of each key in a config. Continuing, trust, pooling and the path checks all ask here.

A role comes from the parameter's type hint, or else from `conventions.py`.
"""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from torchbed.app.config.conventions import RoleSet, conventional_roles
from torchbed.app.config.graph import graph_nodes
from torchbed.app.config.signatures import TRAINER, hints_for, parameters_of, signature_owner
from torchbed.app.config.values import Config
from torchbed.utils.errors import warn_once
from torchbed.utils.hints import is_float
from torchbed.utils.nested import join_key
from torchbed.utils.roles import PLACES_SAMPLES, SHAPES_WEIGHTS, Fixed, Role

# With these, another value still makes the same run.
KEEP_THE_RUN = (Role.HARDWARE, Role.NEUTRAL, Role.OUTPUT_PATH)
# With these, runs that differ are pooled into one row of a report.
POOLED = (Role.REPLICATE, Role.NEUTRAL, Role.LABEL, Role.OUTPUT_PATH)

# These don't say whether the value may change, so a key with only these inherits that.
_PATH_ROLES = {Role.INPUT_PATH, Role.PATH, Role.PRETRAINED, Role.LOCAL}
_WHY_FIXED = {
    Role.FIXED: "it is fixed for the run",
    Role.SPLIT: PLACES_SAMPLES.reason,
    Role.REPLICATE: "another value makes another run",
}


class Roles:
    """Imports the targets that it is asked about, so a stored config must pass `trust.py` first."""

    def __init__(self, config: Config) -> None:
        self._nodes = dict(graph_nodes(config))
        self._targets: dict[str, Any] = {}

    @classmethod
    def built_in(cls) -> "Roles":
        """The root's, the trainer's and the conventions: all that is known without torch."""
        root = "torchbed.app.experiment.Experiment"
        return cls({"_target_": root, "trainer": {"_target_": TRAINER}})

    def __getitem__(self, key: str) -> RoleSet:
        parent, _, name = key.rpartition(".")
        return self.of(parent, self._nodes.get(parent, {}), name)

    def has(self, key: str, *roles: object) -> bool:
        return not self[key].isdisjoint(roles)

    def of(self, parent: str, node: Config, name: str) -> RoleSet:
        """The roles of `node[name]`, where `node` is the dict under the key `parent`."""
        roles: RoleSet = frozenset()
        for more in self._nearest_first(parent, node, name):
            roles |= more
            if roles - _PATH_ROLES:
                break
        return roles

    def why_fixed(self, key: str) -> str | None:
        """None for a key that may change when the run is continued."""
        roles = self[key]
        reasons = [role.reason for role in roles if isinstance(role, Fixed)]
        reasons += [reason for role, reason in _WHY_FIXED.items() if role in roles]
        return reasons[0] if reasons else None

    def is_float(self, key: str) -> bool:
        """Whether the nearest type hint says that 1 and 1.0 are one value."""
        parent, _, name = key.rpartition(".")
        target = self._target(self._nodes.get(parent, {}))
        return bool(target) and is_float(next(filter(None, hints_for(target, name)), None))

    def defaults(self, node: Config) -> Config:
        """What the node's target takes for arguments that are left out, where YAML can say it."""
        target = self._target(node)
        parameters = parameters_of(target)[0] if target else {}
        defaults = {}
        for name, parameter in parameters.items():
            with suppress(TypeError):
                defaults[name] = _as_plain(parameter.default)
        return defaults

    def describe(self) -> dict[str, Any]:
        """For `keys.yaml`, from which reports learn this without importing anything."""
        roles, defaults, floats = {}, {}, []
        for parent, node in self._nodes.items():
            known = self.defaults(node)
            for name in node:
                key, found = join_key(parent, name), self.of(parent, node, name)
                if names := sorted(r.value for r in found - {Role.TUNABLE} if isinstance(r, Role)):
                    roles[key] = names
                if name in known:
                    defaults[key] = known[name]
                if self.is_float(key):
                    floats.append(key)
        return {"roles": roles, "defaults": defaults, "floats": floats}

    def _nearest_first(self, parent: str, node: Config, name: str) -> Iterator[RoleSet]:
        """The key's own roles, then those of each dict above it, then the default."""
        key = join_key(parent, name)
        yield self._own_roles(key, node, name)
        while parent:
            above, _, name = parent.rpartition(".")
            yield self._own_roles(parent, self._nodes.get(above, {}), name)
            if self._is_optimizer_or_scheduler(self._nodes.get(parent, {})):
                yield frozenset([Role.TUNABLE])
            parent = above
        builds_network = key.startswith("model.") and key.count(".") > 1
        yield frozenset([SHAPES_WEIGHTS if builds_network else Role.TUNABLE])

    def _own_roles(self, key: str, node: Config, name: str) -> RoleSet:
        if target := self._target(node):
            for hint in hints_for(target, name):
                if roles := _roles_in(hint):
                    return roles
        return conventional_roles(key)

    def _is_optimizer_or_scheduler(self, node: Config) -> bool:
        if not (node.get("_partial_") and (target := self._target(node))):
            return False
        from torch.optim import Optimizer, lr_scheduler

        if isinstance(target, type) and issubclass(target, Optimizer | lr_scheduler.LRScheduler):
            return True
        first = next(iter(parameters_of(target)[0]), None)  # a factory's, left open by the config
        return first in ("params", "optimizer") and first not in node

    def _target(self, node: Config) -> Any:
        if not isinstance(path := node.get("_target_"), str):
            return None
        if path not in self._targets:
            self._targets[path] = None
            with suppress(Exception):  # the job meets the same error, and reports it
                self._targets[path] = signature_owner("_target_", path)
        return self._targets[path]


def _roles_in(hint: Any) -> RoleSet:
    """Also inside a union: `Annotated[str, Role.PATH] | None`."""
    if get_origin(hint) is not Annotated:
        return frozenset().union(*map(_roles_in, get_args(hint)))
    return frozenset(filter(None, map(_as_role, get_args(hint)[1:])))


def _as_role(extra: Any) -> Role | Fixed | None:
    """None for an annotation that serves something else."""
    if isinstance(extra, Fixed):
        return extra
    if extra is Fixed:
        return Role.FIXED
    if not isinstance(extra, str):
        return None
    names = [role.value for role in Role]
    if extra in names:
        return Role(extra)
    for near in difflib.get_close_matches(extra.lower(), names, n=1, cutoff=0.8):
        warn_once(f"The annotation {extra!r} is no role. Did you mean {near!r}?")
    return None


def _as_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_plain, value))
    if value is Parameter.empty or type(value) not in (bool, int, float, str, type(None)):
        raise TypeError(value)
    return value
