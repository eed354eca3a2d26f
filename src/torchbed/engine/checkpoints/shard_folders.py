"""The folders with the tensors of sharded checkpoints. Each lasts while an index names it."""

import re
import shutil
import uuid
from functools import lru_cache
from pathlib import Path

from torchbed.utils.files import link, replacing
from torchbed.utils.links import own_folder

_NAME = "[0-9a-f]{16}"


def new_name() -> str:
    return uuid.uuid4().hex[:16]


def folder_of(index: Path, name: str) -> Path:
    if not re.fullmatch(_NAME, name):  # it comes from a file, and must not lead elsewhere
        raise ValueError(name)
    return index.with_name("shards") / name


def bring_along(source: Path, target: Path) -> None:
    """Before a checkpoint gets a name in another folder, links its shards there, if it has any."""
    if (name := _named_by(source)) and not (folder := folder_of(target, name)).exists():
        own_folder(folder.parent, keep="*")
        with replacing(folder) as temporary:
            temporary.mkdir()
            for file in folder_of(source.resolve(), name).glob("*.safetensors"):
                link(file, temporary / file.name)


def remove_unnamed(checkpoints: Path) -> None:
    """Those of replaced checkpoints, and what a kill left. No write may be under way."""
    if not (shards := checkpoints / "shards").is_dir():
        return
    own_folder(shards, keep="*")
    named = {_named_by(each) for each in checkpoints.glob("[!.]*") if each.is_file()}
    for folder in shards.glob("*"):
        if folder.name not in named and re.search(_NAME, folder.name):
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder, ignore_errors=True)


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
