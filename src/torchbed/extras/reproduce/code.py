"""Makes a snapshot runnable, in a copy: Python would write its caches into the run."""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from torchbed import migrate
from torchbed.app.commands import short_path
from torchbed.extras.reproduce.history import Start
from torchbed.utils import sources
from torchbed.utils.errors import UsageError
from torchbed.utils.snapshot import EXTERNAL, digest
from torchbed.utils.sources import IGNORED, NOT_SOURCE
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)


def read_snapshot(folder: Path) -> dict[str, bytes]:
    paths = [path for path in folder.rglob("*") if "__pycache__" not in path.parts]
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def check_out(start: Start, copy: Path) -> None:
    if not (start.code and start.code.is_dir()):
        lacking = start.code or f"A snapshot of {start.run.folder}"
        if start.code and start.code.is_symlink():
            lacking = f"{start.code} is a link to the sweep's {start.code.readlink().name}, which"
        raise UsageError(f"{lacking} is not there. --current-code runs without it.")
    files, where = read_snapshot(start.code), short_path(start.code)
    if digest(files) != start.record.get("source_hash"):
        log.warning("%s has been changed since the run wrote it.", where)
    package = str(start.config.get("_target_")).partition(".")[0]
    for name, content in migrate.snapshot(files, start.record, package).items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)

    if names := list_some(list(_add_left_out(start, copy))):
        log.info("%s lacks %s, so the project's present version stands in.", where, names)


def current_project() -> Path:
    """The checkout that the user is in, which need not be the installed one."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "train.py").is_file() and (folder / "src" / sources.PACKAGE.name).is_dir():
            return folder
    return sources.ROOT


def python_path(start: Start, copy: Path) -> list[Path]:
    folders = start.record.get("python_path", [".", EXTERNAL])
    return [copy / str(folder) for folder in dict.fromkeys(["src", ".", *folders])]


def _add_left_out(start: Start, copy: Path) -> Iterator[str]:
    """Code may read files beside it. This yields only those that belong to the code itself."""
    recorded = Path(start.record.get("project", ""))
    project = recorded if recorded.is_absolute() and recorded.is_dir() else sources.ROOT
    for name, reason in start.record.get("left_out", {}).items():
        source, target = project / name, Path(os.path.normpath(copy / name))
        holds_run = start.run.folder.resolve().is_relative_to(source.resolve())
        if copy in target.parents and source.exists() and not (holds_run or target.exists()):
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.suffix == ".py":  # by a link it would find the project's other files
                shutil.copyfile(source, target)
            else:
                target.symlink_to(source)
            is_in_package = name.startswith("src/") and reason not in (IGNORED, NOT_SOURCE)
            if is_in_package:
                yield name
