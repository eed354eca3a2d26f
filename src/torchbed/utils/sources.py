"""Where the project is, which files it has, and its git state."""

import os
import subprocess
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from torchbed.utils import snapshot

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1] if PACKAGE.parent.name == "src" else None  # None once installed
ROOT = CHECKOUT or PACKAGE.parent  # what the names in a snapshot start from
PROJECT = CHECKOUT or Path.cwd()  # the user's folder
CONF = (CHECKOUT or PACKAGE) / "conf"
# As a library, torchbed has its options in the package, and the user's own come before them.
OWN_CONF = PROJECT / "conf"

MAX_BYTES = 20_000_000  # of a snapshot


def find_config(name: str) -> Path:
    """A file such as "trainer/default.yaml": the user's own, or else the built-in one."""
    return OWN_CONF / name if (OWN_CONF / name).exists() else CONF / name


def git_state() -> dict[str, Any] | None:
    """None outside git, and before the first commit."""
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("status", "--porcelain")
    return {"commit": commit.strip(), "dirty": bool(changes)} if commit else None


def take_snapshot(
    skipped: Iterable[Any], include: Iterable[str] = (), max_bytes: float = MAX_BYTES
) -> snapshot.Snapshot:
    """Of the checkout, or else of the installed package. `skipped` are folders of data or runs."""
    folders = ("src/", "conf/") if CHECKOUT else (f"{PACKAGE.name}/",)
    project = snapshot.Project(ROOT, bool(CHECKOUT), folders, *_list_files(), PROJECT)
    return snapshot.take(project, skipped, include, max_bytes)


def _list_files() -> tuple[list[str], list[str]]:
    """The project's files, and the files and folders that it ignores."""
    others = ("ls-files", "-z", "--others", "--exclude-standard")
    if not (listed := CHECKOUT and _git(*others, "--cached")):
        return _walk(CHECKOUT or PACKAGE)
    ignored = _git(*others, "--ignored", "--directory")
    return listed.split("\0")[:-1], ignored.split("\0")[:-1]


def _walk(top: Path) -> tuple[list[str], list[str]]:
    """Outside git, what is hidden or in the top `.gitignore` counts as ignored."""
    ignore = top / ".gitignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    patterns = ["__pycache__", ".*", *(line.strip().rstrip("/") for line in lines if line.strip())]

    def is_ignored(path: Path, relative: str) -> bool:
        spellings = (path.name, relative, f"/{relative}")
        is_listed = any(fnmatch(each, pattern) for each in spellings for pattern in patterns)
        return is_listed or os.path.exists(path / "pyvenv.cfg")

    names, ignored, folders = [], [], [top]
    while folders:
        for path in folders.pop().glob("*"):
            name, is_folder = path.relative_to(ROOT).as_posix(), path.is_dir()
            if is_ignored(path, name):
                ignored.append(f"{name}/" if is_folder else name)
            elif is_folder and not path.is_symlink():
                folders.append(path)
            else:
                names.append(name)
    return names, ignored


def _git(*arguments: str) -> str:
    """Git's output for the checkout or else the working directory, or "" if it fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)
