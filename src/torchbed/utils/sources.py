"""Where the project is, and which of its files are code. Git says which files belong to it."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = Path(__file__).resolve().parents[1]
CHECKOUT = PACKAGE.parents[1] if PACKAGE.parent.name == "src" else None  # None once installed
ROOT = CHECKOUT or PACKAGE.parent  # Names in a snapshot start here.
PROJECT = CHECKOUT or Path.cwd()  # This is the user's folder.
CONF = (CHECKOUT or PACKAGE) / "conf"
# As a library, torchbed has its options in the package, and the user's own come before them.
OWN_CONF = PROJECT / "conf"

STORED_LISTING = ".listing.json"  # A sweep's working copy has this file in place of git.
NOT_SOURCE, IGNORED = "not source", "ignored"

_SOURCE = re.compile(
    r".*\.(py|ya?ml|toml|cfg|sh|sbatch|c|cc|cpp|cu|h)|Makefile|(constraints|requirements).*\.txt"
)
_TAKEN_WHOLE = ("src/", "conf/") if CHECKOUT else (f"{PACKAGE.name}/",)
_BESIDE_CODE = re.compile(r"torchbed/extras/\w+/(README\.md|tests/)")
_OF_PYTHON = tuple(os.path.dirname(file) + os.sep for file in (os.__file__, sys.executable))


class Listing(NamedTuple):
    """The project's files, by their paths from `root`."""

    root: str
    git: dict[str, Any] | None  # None outside git, and before the first commit
    names: list[str]  # all that isn't ignored
    code: list[str]
    left_out: dict[str, str]  # what lies beside the code, and why; a folder ends with a slash


def find_config(name: str) -> Path:
    """Finds a file such as "trainer/default.yaml": the user's own, or else the built-in one."""
    return OWN_CONF / name if (OWN_CONF / name).exists() else CONF / name


def is_source(name: str) -> bool:
    return _SOURCE.fullmatch(os.path.basename(name)) is not None


def is_own(path: str) -> bool:
    """Whether the file is torchbed's or the user's, and not Python's or a library's."""
    is_library = path.startswith(_OF_PYTHON) or "site-packages" in path or "dist-packages" in path
    return os.path.isabs(path) and (not is_library or path.startswith(f"{PACKAGE}{os.sep}"))


def is_users_module(name: str) -> bool:
    """Whether the imported module is the user's, and neither torchbed's nor a library's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" or bool(file and is_own(file) and not name.startswith("torchbed."))


def list_project(skipped: Iterable[str | Path | None] = ()) -> Listing:
    """Lists the checkout, or else the installed package. `skipped` are folders of data or runs."""
    if (ROOT / STORED_LISTING).exists():
        return Listing(*json.loads((ROOT / STORED_LISTING).read_bytes()))
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard") if CHECKOUT else ""
    names = listed.split("\0")[:-1] or list(_walk(CHECKOUT or PACKAGE))
    folders = folders_of(names)
    outside = {Path(str(path)).resolve() for path in skipped if path}
    not_code = tuple(name for name in folders if ROOT / name in outside or _is_run(ROOT / name))
    code = [
        name
        for name in names
        if (is_source(name) or name.startswith(_TAKEN_WHOLE))
        and not (name.startswith(not_code) or _BESIDE_CODE.search(name))
        and os.path.isfile(ROOT / name)  # Git lists deleted files too.
    ]
    commit = git("rev-parse", "HEAD").strip()
    state = {"commit": commit, "dirty": bool(git("status", "--porcelain"))} if commit else None
    known = {*names, *folders}
    left_out = {name: NOT_SOURCE if name in known else IGNORED for name in _beside(code)}
    return Listing(str(ROOT), state, names, code, left_out)


def folders_of(names: Iterable[str]) -> set[str]:
    """Returns every folder above these files, each with a slash at its end."""
    return {name[: slash.end()] for name in names for slash in re.finditer("/", name)}


def _is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in ("result.json", "multirun.yaml"))


def _beside(code: list[str]) -> Iterator[str]:
    """Yields the other entries of the folders that hold the code."""
    folders = folders_of(code)
    taken = {*code, *folders}
    for folder in sorted({"", *folders} if CHECKOUT else folders):
        for path in (ROOT / folder).iterdir():
            name = folder + path.name + "/" * os.path.isdir(path)
            if name not in taken and path.name not in (".git", "__pycache__"):
                yield name


def _walk(top: Path) -> Iterator[str]:
    """Lists the files outside git, but for hidden ones and those in the top `.gitignore`."""
    ignore = top / ".gitignore"
    lines = ignore.read_text(encoding="utf-8").splitlines() if ignore.exists() else []
    patterns = ["__pycache__", ".*", *(line.strip().rstrip("/") for line in lines)]
    waiting = list(top.glob("*"))
    for path in waiting:
        name = path.relative_to(ROOT).as_posix()
        spellings = (path.name, name, f"/{name}")
        if any(fnmatch(each, pattern) for each in spellings for pattern in patterns):
            continue
        if not path.is_dir() or path.is_symlink():
            yield name
        elif not os.path.exists(path / "pyvenv.cfg"):
            waiting += path.glob("*")


def git(*arguments: str) -> str:
    """Returns git's output in the checkout or else the working directory, or "" if it fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)
