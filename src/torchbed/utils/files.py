"""Atomic writes, and locks that are released when their process dies."""

import errno
import getpass
import hashlib
import json
import logging
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock

from torchbed.utils.errors import SystemFault

log = logging.getLogger(__name__)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` if the block succeeds."""
    # Beside the target: across filesystems the rename would be a copy.
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        os.replace(temporary, path)
    except OSError as error:
        raise SystemFault(
            f"Could not write {path}: {error.strerror or error}. "
            "Earlier files are intact: free some space or fix the permissions, then continue."
        ) from error
    finally:
        remove(temporary)


def remove_leftovers(folder: Path) -> None:
    """Removes what `replacing` left behind in a killed process."""
    for path in folder.glob(".*.partial"):
        remove(path)


def remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON: NaN and infinities become null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return list(map(strict, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    write_text(path, json.dumps(strict(value), indent=2, allow_nan=False) + "\n")


def link(source: Path, target: Path) -> None:
    """Gives a file a second name, by copying only where hard links don't work."""
    if target.exists() and target.samefile(source):
        return
    with replacing(target) as temporary:
        try:
            os.link(source.resolve(), temporary)
        except OSError:
            shutil.copyfile(source, temporary)


def try_lock(path: Path, timeout: float = 0) -> AbstractContextManager[object] | None:
    """Locks the file until the returned context ends. None if another process holds it."""
    if path.is_symlink() or path.is_fifo():  # A received folder may hold anything.
        path.unlink()
    # A soft lock would outlive a job that is killed on another machine.
    lock = filelock.FileLock(path, timeout, fallback_to_soft=False)
    try:
        return lock.acquire()
    except filelock.Timeout:
        return None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    log.warning("This filesystem has no locks, so start no second run in %s.", path.parent)
    return nullcontext()


def is_first(marker: Path) -> bool:
    """True for only one of the processes that ask with this path."""
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return False
    return True


def machine_lock(name: str) -> AbstractContextManager[object]:
    """Waits until no other process of this user on this machine holds `name`."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    digest = hashlib.sha256(f"{user}:{name}".encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir(), f"torchbed-{digest}.lock")
    return try_lock(path, timeout=-1) or nullcontext()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
