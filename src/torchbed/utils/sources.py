"""The project's source files and git state, for a run's record."""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1] if PACKAGE.parent.name == "src" else None  # None once installed

MAX_BYTES = 1_000_000
_SOURCE = re.compile(
    r".*\.(py|ya?ml|toml|cfg|sh|sbatch|c|cc|cpp|cu|h)|Makefile|(constraints|requirements).*\.txt"
)
_SECRET_NAME = re.compile(r"secret|credential|password|(?<![a-z])(token|key)s?\.(?!py)", re.I)
# What follows a word like "key" in an assignment of a long value with a digit.
_VALUE = rb"['\"]?\s*[:=]\s*['\"]?(?=[\w/+-]*\d)[\w/+-]{16,}"
# One pattern each: with a literal start, a search is ten times as fast.
_SECRET_TEXTS = [
    re.compile(rb"private key-{5}"),
    *(re.compile(word + _VALUE) for word in (b"key", b"secret", b"password", b"token")),
]


def git_state() -> dict[str, Any] | None:
    """None outside git, and before the first commit."""
    commit = _git("rev-parse", "HEAD")
    changes = commit and _git("status", "--porcelain")
    return {"commit": commit.strip(), "dirty": bool(changes)} if commit else None


def collect(targets: Iterable[str], skipped: Iterable[Any]) -> dict[str, bytes]:
    """The checkout's source, or the installed package's, with the targets' modules beside it."""
    root = CHECKOUT or PACKAGE
    listed = CHECKOUT and _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = listed.split("\0") if listed else list(_walk(root))
    outside = [Path(path).resolve() for path in skipped if path]
    prefixes = tuple(f"{p.relative_to(root).as_posix()}/" for p in outside if root in p.parents)
    is_run_folder = cache(lambda folder: os.path.exists(root / folder / "result.json"))
    paths = {
        name if CHECKOUT else f"{PACKAGE.name}/{name}": root / name
        for name in names
        if _SOURCE.fullmatch(os.path.basename(name))
        and not name.startswith(prefixes)
        and not any(is_run_folder(name[: slash.start()]) for slash in re.finditer("/", name))
    }
    for target in targets:
        module = sys.modules.get(str(target).rpartition(".")[0])
        file = Path(getattr(module, "__file__", None) or root)
        if not file.is_relative_to(root) and not file.is_relative_to(sys.prefix):
            paths[f"external/{module and module.__name__}.py"] = file
    contents = {name: _read(path) for name, path in paths.items()}
    return {name: content for name, content in contents.items() if content is not None}


def _read(path: Path) -> bytes | None:
    """None for a link, a large file, and one that seems to hold a secret."""
    try:
        status = path.lstat()
    except OSError:  # git lists deleted files too
        return None
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
        return None
    content = path.read_bytes()
    lowered = content.lower()
    is_option = re.search(rb"^_target_:", content, re.MULTILINE)  # its name is a class's
    has_secret_name = _SECRET_NAME.search(path.name) and not is_option
    is_secret = has_secret_name or any(pattern.search(lowered) for pattern in _SECRET_TEXTS)
    return None if is_secret else content


def _walk(root: Path) -> Iterator[str]:
    """Outside git: everything that is neither hidden nor in the top `.gitignore`."""
    ignore = root / ".gitignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    patterns = [line.strip().rstrip("/") for line in lines if line.strip()]

    def is_shown(folder: str, name: str) -> bool:
        relative = Path(folder, name).relative_to(root).as_posix()
        spellings = (name, relative, f"/{relative}")
        is_ignored = any(fnmatch(each, pattern) for each in spellings for pattern in patterns)
        is_environment = os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
        return not (name.startswith(".") or is_ignored or is_environment)

    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if is_shown(folder, name)]
        for name in filter(_SOURCE.fullmatch, files):
            if is_shown(folder, name):
                yield Path(folder, name).relative_to(root).as_posix()


def _git(*arguments: str) -> str:
    """Git's output for the checkout or else the working directory, or "" if it fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)
