"""A sweep's jobs import from a copy of the code, so that editing during the sweep changes none.

What lies beside the code is linked into the copy, so that paths from `__file__` still lead there.
"""

import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchbed.utils import snapshot, sources
from torchbed.utils.files import remove_if_empty

log = logging.getLogger(__name__)

# It lies in the project and not in the sweep's folder, whose copies must not follow its links.
FOLDER = ".sweep_cache"


@contextmanager
def working_copy(skipped: Iterable[Path], keep: bool = False) -> Iterator[Path | None]:
    """Yields the copy, or None if torchbed is installed or read-only, and so isn't being edited.

    With `keep`, the copy outlives a block that succeeds, and the caller has to `remove` it.
    """
    if not (sources.CHECKOUT and os.access(sources.CHECKOUT, os.W_OK)):
        yield None
        return
    root, listing = sources.CHECKOUT, sources.list_project(skipped)
    (root / FOLDER).mkdir(exist_ok=True)
    copy, is_kept = Path(tempfile.mkdtemp(dir=root / FOLDER)), False
    try:
        (copy / sources.STORED_LISTING).write_text(json.dumps(listing))
        for name in sorted(sources.folders_of(listing.code)):
            (copy / name).mkdir()
        linked = _beside_code(listing)
        for name in listing.code:
            if os.path.getsize(root / name) > snapshot.MAX_BYTES:
                linked.append(name)
            else:
                shutil.copy(root / name, copy / name)
        for name in linked:
            with suppress(OSError):  # Windows may allow no links.
                (copy / name).symlink_to(root / name)
        _import_from(copy, root)
        yield copy
        is_kept = keep
    finally:
        sys.path[:] = [moved(entry, copy, root) for entry in sys.path]
        if not is_kept:
            remove(copy.name)


def remove(name: str) -> None:
    """Removes the copy of this name, but for the files that its jobs wrote into it."""
    copy = sources.PROJECT / FOLDER / Path(name).name
    with suppress(OSError, ValueError):  # It may be gone, or a full disk may have cut it short.
        listing = sources.Listing(*json.loads((copy / sources.STORED_LISTING).read_bytes()))
        for file in (sources.STORED_LISTING, *listing.code, *_beside_code(listing)):
            (copy / file).unlink(missing_ok=True)
        for folder in sorted({"", *sources.folders_of(listing.code)}, reverse=True):
            shutil.rmtree(copy / folder / "__pycache__", ignore_errors=True)
            remove_if_empty(copy / folder)
        remove_if_empty(copy.parent)
        if copy.exists():
            log.warning("The jobs wrote files beside their code. Those are in %s", copy)


def enter() -> None:
    """Slurm starts a job in the project's folder, which Python puts before the copy."""
    if (sources.ROOT / sources.STORED_LISTING).exists():
        _import_from(sources.ROOT, Path(sources.list_project().root))


def moved(path: str, old: Path, new: Path) -> str:
    """Returns a folder's place in `new`, if it lies in `old` and has a folder of its own there."""
    with suppress(ValueError):
        if (place := new / Path(path).resolve().relative_to(old)).is_dir():
            return str(place.resolve())
    return path


def _beside_code(listing: sources.Listing) -> list[str]:
    return [name.rstrip("/") for name in listing.left_out if not name.startswith(".")]


def _import_from(copy: Path, root: Path) -> None:
    """Redirects the imports of this process, and of those that it starts."""
    sys.path[:] = [moved(entry, root, copy) for entry in sys.path]
    inner = [entry for entry in sys.path if Path(entry).is_relative_to(copy)]
    others = [moved(x, root, copy) for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*inner, *others]))
