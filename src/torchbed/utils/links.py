"""A received folder may hold links. Writing through one would change a file elsewhere."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchbed.utils.files import replacing

log = logging.getLogger(__name__)


def own_file(path: Path, signature: bytes | None = None) -> None:
    """Call it before changing a file in place. `replacing` needs none: it follows no link.

    A linked file is copied only if it has the `signature`. Any other might be a private one,
    which would then be shared with the run.
    """
    if path.is_symlink():
        with _replacing_link(path) as target:
            if signature and has_signature(target, signature):
                _copy(target, path)
    elif path.is_file():
        if path.stat().st_nlink > 1:  # as `cp -al` leaves it
            _copy(path, path)
    elif path.exists() and not path.is_dir():  # a pipe or a device
        path.unlink()


def own_folder(path: Path, keep: str | None = None) -> None:
    """Call it before writing into a folder. Files that match `keep` stay in reach, as links."""
    if path.is_symlink():
        with _replacing_link(path) as target:
            for each in target.glob(keep) if keep else ():
                path.mkdir(exist_ok=True)
                (path / each.name).symlink_to(each)


def has_signature(path: Path, signature: bytes) -> bool:
    """Whether it is a file with these bytes near its beginning."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(64)


@contextmanager
def _replacing_link(path: Path) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    path.unlink()
    yield target
    log.warning("%s was a link, and is replaced. %s stays as it is.", path, target)


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as temporary:
        shutil.copyfile(source, temporary)
