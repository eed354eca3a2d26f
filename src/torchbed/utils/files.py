"""Atomic writes, and locks that are released when their process dies."""

import errno
import getpass
import hashlib
import json
import logging
import math
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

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
        _remove(temporary)


def remove_leftovers(folder: Path) -> None:
    """Removes what `replacing` left behind in a killed process."""
    for path in folder.glob(".*.partial"):
        _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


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


def try_lock(path: Path) -> IO[bytes] | None:
    """The open, locked file, or None if another process holds it. Closing it unlocks."""
    if path.is_symlink() or path.is_fifo():  # in a received folder
        path.unlink()
    file = path.open("ab")
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Unlike flock, forked loader workers don't inherit this and keep it alive.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            return None
        log.warning("%s can't be locked (%s): start no second run there.", path, error.strerror)
    return file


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
    while (lock := try_lock(Path(tempfile.gettempdir(), f"torchbed-{digest}.lock"))) is None:
        time.sleep(0.05)
    return lock
