"""Remembers the project's files as this process read them.

By the time that a job starts, a file on disk may no longer be the one that is running: a sweep
imports its modules once, and people go on editing.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from types import ModuleType

as_read: dict[str, bytes] = {}  # by absolute path

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_OF_PYTHON = tuple(os.path.dirname(file) + os.sep for file in (os.__file__, sys.executable))


def install() -> None:
    for path in own_modules().values():
        remember(path)
    sys.meta_path.insert(0, _Watcher())


def remember(path: str | os.PathLike[str]) -> None:
    with suppress(OSError), open(path, "rb") as file:
        as_read[os.path.realpath(path)] = file.read()


def own_modules() -> dict[str, str]:
    """The file of each imported module that is neither Python's nor an installed library's."""
    files = {
        name: vars(module).get("__file__")  # not getattr, which makes lazy modules import
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
    }
    own = {name: x for name, x in files.items() if isinstance(x, str) and is_own(x)}
    # Libraries also generate modules in temporary folders, under their own names.
    return {name: x for name, x in own.items() if is_own(files.get(name.partition(".")[0]) or x)}


def is_own(path: str) -> bool:
    is_library = path.startswith(_OF_PYTHON) or "site-packages" in path or "dist-packages" in path
    return os.path.isabs(path) and (not is_library or (path + os.sep).startswith(_PACKAGE))


class _Watcher:
    """Finds no module itself, and so leaves the import to the usual finders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        if path is None or any(map(is_own, path)):
            spec = PathFinder.find_spec(name, path)
            if spec and spec.origin and spec.origin.endswith(".py") and is_own(spec.origin):
                remember(spec.origin)
