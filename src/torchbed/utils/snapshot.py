"""The snapshot: the code that a run ran, and why other files were left out."""

import hashlib
import logging
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from torchbed.utils import sources
from torchbed.utils.leaks import seems_secret

log = logging.getLogger(__name__)

EXTERNAL = "external"  # This folder holds the modules from outside the project.
LINK, SECRET, TOO_LARGE = "link", "secret", "size"  # These are reasons to leave a file out.
MAX_BYTES = 20_000_000

imported: dict[str, tuple[Path, bytes]] = {}  # the file and the text of each own module, by name
composed: dict[str, bytes] = {}  # These are the YAML files as Hydra got them, by their paths.
_specs: dict[str, object] = {}  # These are of all modules so far. A reload replaces one.
_last_look = time.time()


@dataclass
class Snapshot:
    files: dict[str, bytes]
    left_out: dict[str, str]  # each with its reason
    missed: list[str]  # of those, the ones that the run may need


def read_imported() -> None:
    """Reads the own modules that were imported since the last call, before anyone edits them."""
    global _last_look
    since, _last_look = _last_look, time.time()
    reloaded = [x for x in imported if getattr(sys.modules.get(x), "__spec__", 0) is not _specs[x]]
    for name in [*(sys.modules.keys() - _specs.keys()), *reloaded]:
        # `getattr` would make a lazy module import.
        variables = vars(module) if type(module := sys.modules.get(name)) is ModuleType else {}
        _specs[name], file = variables.get("__spec__"), str(variables.get("__file__"))
        if file.endswith(".py") and sources.is_own(file):
            with suppress(OSError):
                path = Path(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
                imported[name] = path, path.read_bytes()
                is_new = since < path.stat().st_mtime < _last_look
                is_generated = name.startswith("_remote_module")  # torch 2.9 writes it on import.
                if is_new and not is_generated and _is_importable(name, path):
                    log.warning(
                        "%s was edited just before or after its import. The snapshot has the "
                        "edited version.",
                        path,
                    )


def take(
    listing: sources.Listing,
    include: Iterable[str] = (),
    limit: float = MAX_BYTES,
    earlier: Mapping[str, bytes] = {},
) -> Snapshot:
    """Reads the code, up to `limit` bytes. What matches `include` is taken whatever it holds.

    A module or YAML file stands as the run read it, and any other file as it is in `earlier`.
    """
    ran, wanted = _modules_and_their_data(listing)
    wanted |= {name: f"{sources.ROOT}/{name}" for name in listing.code}
    own = Path(listing.root) if sources.CHECKOUT else sources.PROJECT
    if not sources.CHECKOUT:
        wanted |= _matching(own, ["conf/**/*.yaml"])
    forced = _matching(own, include)
    wanted = forced | wanted
    sizes = {name: len(ran[name]) if name in ran else _size(x) for name, x in wanted.items()}

    files, left_out = {}, {}
    # If space runs out, what ran and the source come first, and small files before large ones.
    for name in sorted(wanted, key=lambda x: (x not in ran, not sources.is_source(x), sizes[x], x)):
        if name not in ran and name not in forced and os.path.islink(f"{listing.root}/{name}"):
            left_out[name] = LINK
        elif sizes[name] > limit:
            left_out[name] = TOO_LARGE
        else:
            with suppress(OSError):
                content = ran.get(name) or composed.get(wanted[name]) or earlier.get(name)
                content = content or _read(wanted[name])
                if name not in forced and seems_secret(os.path.basename(name), content):
                    left_out[name] = SECRET
                else:
                    files[name], limit = content, limit - len(content)

    too_large = [name for name, reason in left_out.items() if reason == TOO_LARGE]
    left_out |= {name: why for name, why in listing.left_out.items() if name not in files}
    return Snapshot(files, dict(sorted(left_out.items())), sorted({*too_large, *ran} - set(files)))


def digest(files: Mapping[str, bytes]) -> str:
    return _digest(*sorted(files.items()))


@lru_cache(maxsize=1)  # A sweep's jobs are forked from a process that has asked already.
def _digest(*files: tuple[str, bytes]) -> str:
    return hashlib.sha256(repr(list(files)).encode()).hexdigest()[:12]


def _modules_and_their_data(listing: sources.Listing) -> tuple[dict[str, bytes], dict[str, str]]:
    """Returns the imported modules' texts, and the files to take for them, by snapshot names."""
    ran, names = {}, set(listing.names)
    wanted: dict[str, str] = {}
    # In a sweep, `ROOT` is the working copy, and what git ignores still comes from the project.
    tops = (sources.ROOT, listing.root) if sources.CHECKOUT else (sources.PACKAGE,)
    for module, (path, content) in imported.items():
        if top := next((each for each in tops if str(path).startswith(f"{each}{os.sep}")), None):
            name = path.as_posix()[len(str(top if sources.CHECKOUT else sources.ROOT)) + 1 :]
        elif module == "__main__":
            name = f"{EXTERNAL}/{path.name}"
        elif _is_importable(module, path):
            name = f"{EXTERNAL}/{_file_name(module, path)}"
            if "." not in module and path.name == "__init__.py":
                data = _matching(path.parents[1], [f"{module}/**/[!.]*"])
                is_data = [x for x in data if not x.endswith((".py", ".pyc")) and "/." not in x]
                wanted |= {f"{EXTERNAL}/{each}": data[each] for each in is_data}
        else:
            continue
        ran[name] = content
        if name in names or not top:
            wanted[name] = str(path)
    return ran, wanted


def _file_name(module: str, path: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")


def _is_importable(module: str, path: Path) -> bool:
    """False for a module that was loaded by its path, as libraries load generated code."""
    return path.as_posix().endswith(f"/{_file_name(module, path)}")


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {path.relative_to(folder).as_posix(): str(path) for path in paths}


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()
