"""The roles of keys that no type hint declares.

They serve libraries' classes, and users' classes that declare nothing. A hint wins over them, so
new code declares its roles and adds nothing here.
"""

import re
from functools import cache

from torchbed.app.config.values import Config
from torchbed.utils.roles import (
    ACTS_AT_START,
    DECIDES_SCORES,
    KEEPS_FROZEN,
    PLACES_SAMPLES,
    Fixed,
    Role,
)

RoleSet = frozenset[object]  # of `Role`, `Fixed` and `UNDECLARED_PATH`

UNDECLARED_PATH = "a path that may be read or written"

_OTHER_CLASS = Fixed("the saved state belongs to the other class")
_PATH_ENDINGS = ("dir", "path", "uri", "folder", "file", "entity")

# The first match counts. * stands for part of one name, and ** for any number of names.
_CONVENTIONS: list[tuple[list[str], list[object]]] = [
    (["choices", "**.download", "data.num_workers"], [Role.NEUTRAL]),
    (["model.metrics.**"], [Role.SCORING]),
    (["model**._target_", "data**._target_"], [_OTHER_CLASS]),
    (["**monitor", "callbacks.**.mode", "model.*scheduler*.mode"], [DECIDES_SCORES]),
    (["model.*.amsgrad"], [Fixed("the optimizer's saved state depends on it")]),
    (["model.*optimizer*", "model.*scheduler*", "model.*.**drop**"], [Role.TUNABLE]),
    (["model.net.weights"], [Role.PATH, ACTS_AT_START]),
    (["data.split_seed", "data.*_fraction"], [Role.SPLIT]),
    (["data.sequence_length"], [PLACES_SAMPLES]),
    (["data.root", "data.path"], [Role.PATH, Role.SCORING]),
    # Also once the callback is dropped, and so has no class to ask.
    (["callbacks.freeze.patterns"], [KEEPS_FROZEN]),
    ([f"logger.*.**{ending}" for ending in _PATH_ENDINGS], [Role.OUTPUT_PATH]),
    ([f"callbacks.*.**{ending}" for ending in _PATH_ENDINGS], [UNDECLARED_PATH]),
]


def is_download_folder(key: str, node: Config) -> bool:
    """By torchvision's names. Such a key is a path, although the folder may not exist yet."""
    return key == "data.root" and "download" in node


@cache
def conventional_roles(key: str) -> RoleSet:
    for patterns, roles in _CONVENTIONS:
        if any(_as_regex(pattern).fullmatch(key) for pattern in patterns):
            return frozenset(roles)
    return frozenset()


@cache
def _as_regex(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", "[^.]*"), re.DOTALL)
