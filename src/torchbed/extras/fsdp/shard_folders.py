"""The folders with the tensors of sharded checkpoints.

A run deletes only a folder that it has retired itself, and that no index names. It leaves a mark
before each step that may take the folder's last index away, so the next start can finish the job.
"""

import re
import shutil
import uuid
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from torchbed.utils.files import link, remove_leftovers, replacing
from torchbed.utils.links import own_folder

_NAME = "[0-9a-f]{16}"


def new_name() -> str:
    return uuid.uuid4().hex[:16]


def folder_of(index: Path, name: str) -> Path:
    if not re.fullmatch(_NAME, name):  # it comes from a file, and must not lead elsewhere
        raise ValueError(name)
    return index.with_name("shards") / name


def find(index: Path, name: str) -> Path:
    """The folder beside the index, or above it if the index was moved into a subfolder."""
    places = [folder_of(each, name) for each in (index, *index.parents[:-1])]
    return next(filter(Path.is_dir, places), places[0])


def bring_along(source: Path, target: Path) -> None:
    """Before a checkpoint gets a name in another folder, links its shards there, if it has any."""
    if (name := _named_by(source)) and not (folder := folder_of(target, name)).exists():
        mark(target, name)
        with replacing(folder) as temporary:
            temporary.mkdir()
            for file in find(source.resolve(), name).glob("*.safetensors"):
                link(file, temporary / file.name)


def retire(index: Path) -> None:
    """Call it before the file is replaced or removed."""
    if index.is_file() and (name := _named_by(index)):
        mark(index, name)


def mark(index: Path, name: str) -> None:
    """Lets `remove_retired` delete these shards, unless an index names them by then."""
    shards = folder_of(index, name).parent
    own_folder(shards, keep="*")
    with suppress(OSError):  # The write that follows reports a full disk.
        shards.mkdir(parents=True, exist_ok=True)
        (shards / f".{name}.retired").touch(exist_ok=False)


def remove_retired(checkpoints: Path) -> None:
    """No write may be under way."""
    if not (shards := checkpoints / "shards").is_dir():
        return
    own_folder(shards, keep="*")
    remove_leftovers(shards)
    files = [path for path in checkpoints.rglob("[!.]*") if shards not in path.parents]
    named = {_named_by(path) for path in files if path.is_file()}
    for marker in shards.glob(".*.retired"):
        name = marker.name.split(".")[1]
        if re.fullmatch(_NAME, name) and name not in named:
            folder = shards / name
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder, ignore_errors=True)
        marker.unlink()


def _named_by(checkpoint: Path) -> str | None:
    status = checkpoint.stat()
    return _search(checkpoint, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _search(checkpoint: Path, *version: int) -> str | None:
    """Not by parsing, so that a damaged index still keeps its tensors."""
    with checkpoint.open("rb") as file:
        if file.read(2) == b"PK":  # format 1
            return None
        match = re.search(rf'"shards":\s*"({_NAME})"'.encode(), file.read())
    return match[1].decode() if match else None
