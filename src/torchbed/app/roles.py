"""The role of each key in a config. Resuming, the gate, reports and the path checks all ask here.

A role comes from the parameter's type hint, or else from `TABLE`. A key with neither has the
role of the dict that holds it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

from torchbed.app.graph import graph_nodes
from torchbed.app.targets import TRAINER, hints_for, signature_of
from torchbed.utils.errors import is_typo, warn_once
from torchbed.utils.hints import is_float
from torchbed.utils.nested import Config, join_key
from torchbed.utils.roles import (
    ACTS_AT_START,
    DECIDES_SCORES,
    KEEPS_FROZEN,
    PLACES_SAMPLES,
    SHAPES_WEIGHTS,
    Fixed,
    Role,
)

UNDECLARED_PATH = "a path that may be read or written"
_PATH_NAME = r".*(dir|path|uri|folder|file|entity)"

# For libraries' classes, and users' classes that declare nothing. New code declares its roles.
# The first match counts. `(NAME)` stands for the arguments of a partial whose first parameter has
# that name, which makes it an optimizer or a scheduler. What gets no role from here, nor from a
# dict above it, is a network's fixed setting below `model.NAME`, and tunable elsewhere.
TABLE: dict[str, set[object]] = {
    r"choices|.*\.download|data\.num_workers": {Role.NEUTRAL},
    r"model\.metrics\..*": {Role.SCORING},
    r"(model|data).*\._target_": {Fixed("the saved state belongs to the other class")},
    r".*monitor|callbacks\..*\.mode|model\.\w*scheduler\w*\.mode": {DECIDES_SCORES},
    r"model\.[^.]*\.amsgrad": {Fixed("the optimizer's saved state depends on it")},
    r"model\.[^.]*(optimizer|scheduler)[^.]*|\((params|optimizer)\)": {Role.TUNABLE},
    r"model\.[^.]*\..*drop.*": {Role.TUNABLE},
    r"model\.net\.weights": {Role.PATH, ACTS_AT_START},
    r"data\.(split_seed|[^.]*_fraction)": {Role.SPLIT},
    r"data\.sequence_length": {PLACES_SAMPLES},
    r"data\.(root|path)": {Role.PATH, Role.SCORING},
    r"callbacks\.freeze\.patterns": {KEEPS_FROZEN},  # A dropped callback has no class to ask.
    rf"logger\.[^.]*\.{_PATH_NAME}": {Role.OUTPUT_PATH},
    rf"callbacks\.[^.]*\.{_PATH_NAME}": {UNDECLARED_PATH},
}

# With these, another value still makes the same run.
KEEP_THE_RUN = (Role.HARDWARE, Role.NEUTRAL, Role.OUTPUT_PATH)
# These don't say whether the value may change, so a key with only these inherits that.
_OF_PATHS = {Role.INPUT_PATH, Role.PATH, Role.PRETRAINED, Role.LOCAL}
_WHY_FIXED: dict[object, str] = {
    Role.FIXED: "it is fixed for the run",
    Role.SPLIT: PLACES_SAMPLES.reason,
    Role.REPLICATE: "another value makes another run",
}


class Roles:
    """Imports the targets that it is asked about, so a stored config must pass the gate first."""

    def __init__(self, config: Config) -> None:
        self._nodes = dict(graph_nodes(config))

    @classmethod
    def built_in(cls) -> "Roles":
        """Knows the root's keys, the trainer's and the table, none of which needs torch."""
        root = "torchbed.app.experiment.Experiment"
        return cls({"_target_": root, "trainer": {"_target_": TRAINER}})

    def __getitem__(self, key: str) -> set[object]:
        roles: set[object] = set()
        for more in self._nearest_first(key):
            roles |= more
            if roles - _OF_PATHS:
                break
        return roles

    def has(self, key: str, *roles: object) -> bool:
        return not self[key].isdisjoint(roles)

    def why_fixed(self, key: str) -> str | None:
        """None for a key that may change when the run resumes."""
        reasons = (x.reason if isinstance(x, Fixed) else _WHY_FIXED.get(x) for x in self[key])
        return min(filter(None, reasons), default=None)

    def is_float(self, key: str) -> bool:
        """Whether the nearest type hint says that 1 and 1.0 are one value."""
        return is_float(next(iter(self._hints(key)), None))

    def defaults(self, parent: str) -> Config:
        """Returns the defaults of the target at this key, as far as YAML can say them."""
        defaults = {}
        for name, parameter in self._parameters(parent).items():
            with suppress(TypeError):
                defaults[name] = _as_plain(parameter.default)
        return defaults

    def describe(self) -> Config:
        """Returns `keys.yaml`, from which reports learn all this without importing anything."""
        roles, defaults, floats = {}, {}, []
        for parent, node in self._nodes.items():
            known = self.defaults(parent)
            for name in node:
                key = join_key(parent, name)
                if names := sorted(
                    x.value for x in self[key] - {Role.TUNABLE} if isinstance(x, Role)
                ):
                    roles[key] = names
                if name in known:
                    defaults[key] = known[name]
                if self.is_float(key):
                    floats.append(key)
        return {"roles": roles, "defaults": defaults, "floats": floats}

    def _nearest_first(self, key: str) -> Iterator[set[object]]:
        is_of_network = key.startswith("model.") and key.count(".") > 1
        yield self._own_roles(key)
        while key := key.rpartition(".")[0]:
            yield self._own_roles(key)
            if (node := self._nodes.get(key, {})).get("_partial_"):
                first = next(iter(self._parameters(key)), "")
                yield set() if first in node else _in_table(f"({first})")
        yield {SHAPES_WEIGHTS if is_of_network else Role.TUNABLE}

    def _own_roles(self, key: str) -> set[object]:
        return next(filter(None, map(_roles_in, self._hints(key))), None) or _in_table(key)

    def _hints(self, key: str) -> list[Any]:
        parent, _, name = key.rpartition(".")
        with suppress(Exception):  # If the target can't be imported, the job will report that.
            return list(hints_for(self._nodes[parent]["_target_"], name))
        return []

    def _parameters(self, key: str) -> dict[str, Any]:
        with suppress(Exception):
            return signature_of(key, self._nodes[key]["_target_"]).parameters
        return {}


def _in_table(key: str) -> set[object]:
    return next((x for pattern, x in TABLE.items() if re.fullmatch(pattern, key, re.DOTALL)), set())


def _roles_in(hint: Any) -> set[object]:
    """Looks inside a union too: `Annotated[str, Role.PATH] | None`."""
    if get_origin(hint) is not Annotated:
        return set().union(*map(_roles_in, get_args(hint)))
    roles: set[object] = set()
    for extra in get_args(hint)[1:]:
        if isinstance(extra, Fixed) or extra is Fixed:
            roles.add(Role.FIXED if extra is Fixed else extra)
        elif isinstance(extra, str) and extra in set(Role):
            roles.add(Role(extra))
        elif isinstance(extra, str) and (near := [x.value for x in Role if is_typo(extra, x)]):
            warn_once(f"The annotation {extra!r} is no role. Did you mean {near[0]!r}?")
    return roles


def _as_plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_plain, value))
    if type(value) not in (bool, int, float, str, type(None)):
        raise TypeError(value)
    return value
