"""Quick checksums of the files and folders that a config names."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from torchbed.utils.nested import Config, flatten, is_below, lookup

MOST_BYTES = 64_000_000  # of each file
MOST_FILES = 5000  # of each folder


def of_paths(config: Config, parents: Iterable[str]) -> dict[str, str]:
    """For each key below these whose value is a path that exists."""
    found = {}
    for key, value in flatten(config).items():
        is_path = isinstance(value, str) and value != lookup(config, "paths.data_dir")
        if is_path and is_below(key, parents) and os.path.exists(value):
            found[key] = _of_folder(value) if os.path.isdir(value) else _of_file(value)
    return found


def of_contents(folder: str) -> str:
    """Of the starts of its first files, which show an edit that keeps a file's size."""
    names, checksum = [name for name, _ in islice(_files(folder), MOST_FILES)], 0
    for name in names:
        with suppress(OSError), open(folder + name, "rb") as file:
            checksum = zlib.crc32(file.read(MOST_BYTES // len(names)), checksum)
    return f"{checksum:08x}"


def _of_file(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # reading a pipe would empty it
        return "not read"
    with open(path, "rb") as file:
        return f"{os.path.getsize(path):,} bytes, {zlib.crc32(file.read(MOST_BYTES)):08x}"


def _of_folder(top: str) -> str:
    """Of the names and sizes of its first files."""
    files = list(islice(_files(top), MOST_FILES))
    count = f"{len(files):,}{' or more' if len(files) == MOST_FILES else ''}"
    return f"{count} files, {zlib.crc32(ascii(files).encode()):08x}"


def _files(top: str) -> Iterator[tuple[str, int]]:
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and os.path.isfile(path := os.path.join(folder, name)):
                yield path.removeprefix(top), os.path.getsize(path)
