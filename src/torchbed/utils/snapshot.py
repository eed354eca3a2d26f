"""The code that a run ran: which files belong to it, and why the others were left out."""

import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchbed.utils import imports
from torchbed.utils.leaks import seems_secret

EXTERNAL = "external"  # the folder for modules from outside the project
# Why a file is left out.
NOT_SOURCE, IGNORED, LINK, SECRET, TOO_LARGE = "not source", "ignored", "link", "secret", "size"

_SOURCE = re.compile(
    r".*\.(py|ya?ml|toml|cfg|sh|sbatch|c|cc|cpp|cu|h)|Makefile|(constraints|requirements).*\.txt"
)
_BESIDE_CODE = re.compile(r"torchbed/extras/\w+/(README\.md|tests/)")


class Project(NamedTuple):
    root: Path
    is_checkout: bool  # else `root` also holds other installed packages
    whole_folders: tuple[str, ...]  # of these, all files count, source or not
    names: list[str]
    ignored: list[str]  # a folder ends with a slash
    own: Path  # the user's folder, which is `root` in a checkout


@dataclass
class Snapshot:
    files: dict[str, bytes] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # each with its reason
    missed: list[str] = field(default_factory=list)  # of those, the ones that the run may need
    python_path: list[str] = field(default_factory=list)  # its folders that modules came from


def digest(files: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


def is_source(name: str) -> bool:
    return _SOURCE.fullmatch(os.path.basename(name)) is not None


def take(
    project: Project, skipped: Iterable[str | Path | None], include: Iterable[str], limit: float
) -> Snapshot:
    """What matches a pattern in `include` is taken whatever it holds, up to `limit` bytes."""
    root, snapshot = project.root, Snapshot()
    ran, external_data = _imported(project)
    forced = _matching(project.own, include)
    names = set(project.names)
    wanted = {name: root / name for name in _wanted(project, skipped)} | external_data
    if not project.is_checkout:
        wanted |= _matching(project.own, ["conf/**/*.yaml"])
    wanted |= {n: x for n, x in ran.items() if n in names or n.startswith(f"{EXTERNAL}/")} | forced

    sizes = {name: _size(path) for name, path in wanted.items()}
    # If space runs out, what ran and the source come first, and small files before large ones.
    for name in sorted(wanted, key=lambda n: (n not in ran, not is_source(n), sizes[n], n)):
        path = wanted[name]
        if path.is_symlink() and name not in ran and name not in forced:
            snapshot.left_out[name] = LINK
        elif sizes[name] > limit:
            snapshot.left_out[name] = TOO_LARGE
        elif (content := _read(path)) is None:
            continue  # git lists deleted files too
        elif name not in forced and seems_secret(path.name, content):
            snapshot.left_out[name] = SECRET
        else:
            snapshot.files[name], limit = content, limit - len(content)

    unwanted = _collapsed(names - set(wanted), kept=snapshot.files)
    ignored = [name for name in project.ignored if "__pycache__" not in name and name not in forced]
    reasons = dict.fromkeys(unwanted, NOT_SOURCE) | dict.fromkeys(ignored, IGNORED)
    too_large = [name for name, reason in snapshot.left_out.items() if reason == TOO_LARGE]
    snapshot.missed = sorted({*too_large, *(ran.keys() - snapshot.files.keys())})
    snapshot.left_out = dict(sorted((reasons | snapshot.left_out).items()))
    snapshot.python_path = _python_path(root, snapshot.files)
    return snapshot


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _wanted(project: Project, skipped: Iterable[str | Path | None]) -> Iterator[str]:
    root = project.root
    outside = [Path(path).resolve() for path in skipped if path]
    prefixes = tuple(f"{p.relative_to(root).as_posix()}/" for p in outside if root in p.parents)
    is_run_folder = cache(lambda folder: os.path.exists(root / folder / "result.json"))
    for name in project.names:
        counts = is_source(name) or name.startswith(project.whole_folders)
        is_in_run = any(is_run_folder(name[: slash.start()]) for slash in re.finditer("/", name))
        if counts and not (name.startswith(prefixes) or is_in_run or _BESIDE_CODE.search(name)):
            yield name


def _imported(project: Project) -> tuple[dict[str, Path], dict[str, Path]]:
    """By their names in the snapshot: the modules, and the data of packages from elsewhere."""
    modules: dict[str, Path] = {}
    data: dict[str, Path] = {}
    for module, file in imports.own_modules().items():
        path = Path(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
        if path.suffix != ".py" or not (path.exists() or str(path) in imports.as_read):
            continue
        if path.is_relative_to(project.root):
            name = path.relative_to(project.root).as_posix()
            if project.is_checkout or name.startswith(project.whole_folders):
                modules[name] = path
                continue
        depth = module.count(".") + (path.name == "__init__.py")
        inner = "/".join(path.parts[-1 - depth :])
        if inner.removesuffix(".py").removesuffix("/__init__") != module.replace(".", "/"):
            if module == "__main__":
                modules[f"{EXTERNAL}/{path.name}"] = path
            continue  # it was loaded by its path, and no import would find it
        modules[f"{EXTERNAL}/{inner}"] = path
        if depth == 1 and path.name == "__init__.py":
            data |= dict(_package_data(path.parent))
    return modules, data


def _package_data(package: Path) -> Iterator[tuple[str, Path]]:
    for path in package.rglob("[!.]*"):
        name = path.relative_to(package.parent).as_posix()
        if path.suffix not in (".py", ".pyc") and "/." not in name and path.is_file():
            yield f"{EXTERNAL}/{name}", path


def _size(path: Path) -> int:
    try:
        status = path.stat()
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _read(path: Path) -> bytes | None:
    if (content := imports.as_read.get(os.path.realpath(path))) is not None:
        return content
    return path.read_bytes() if path.is_file() and os.access(path, os.R_OK) else None


def _collapsed(names: Iterable[str], kept: Iterable[str]) -> set[str]:
    """A folder of which nothing is kept stands for all that it holds."""
    used = {name[: slash.end()] for name in kept for slash in re.finditer("/", name)}
    collapsed = set()
    for name in names:
        folders = (name[: slash.end()] for slash in re.finditer("/", name))
        collapsed.add(next((folder for folder in folders if folder not in used), name))
    return collapsed


def _python_path(root: Path, files: dict[str, bytes]) -> list[str]:
    entries = [Path(entry).resolve() for entry in sys.path]
    inner = [each.relative_to(root).as_posix() for each in entries if each.is_relative_to(root)]
    return [
        folder
        for folder in dict.fromkeys([*inner, EXTERNAL])
        if folder == "." or any(name.startswith(f"{folder}/") for name in files)
    ]
