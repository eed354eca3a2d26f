import hashlib
import json
import logging
import os
import platform
import shlex
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import torch

from torchbed.data.fingerprint import fingerprint
from torchbed.engine import Callback, Context, Role, UsageError
from torchbed.utils import packages, snapshot, sources
from torchbed.utils.errors import SystemFault
from torchbed.utils.files import remove, replacing, write_json, write_text
from torchbed.utils.hints import Amount
from torchbed.utils.links import own_folder
from torchbed.utils.nested import lookup
from torchbed.utils.snapshot import MAX_BYTES, TOO_LARGE, Snapshot, digest
from torchbed.utils.text import as_yaml, list_some

log = logging.getLogger(__name__)

PACKAGES = ("torchbed", "torch", "torchvision", "torchmetrics", "numpy", "pillow", "hydra-core")
VARIABLES = (  # of the environment, which can change the rounding
    *("OMP_NUM_THREADS", "MKL_DYNAMIC", "MKL_CBWR", "ATEN_CPU_CAPABILITY", "PYTHONHASHSEED"),
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
)


class Provenance(Callback):
    """Records what it takes to reproduce the run: `provenance.json`, its code and its packages.

    A continued run adds an entry under `continued`, and another copy of whatever has changed.
    """

    _taken: Snapshot | None = None

    def __init__(
        self,
        snapshot: bool = True,
        include: Annotated[list[str] | None, Role.NEUTRAL, Role.LOCAL] = None,
        max_megabytes: Annotated[Amount | None, Role.NEUTRAL, Role.LOCAL] = None,
    ) -> None:
        self.snapshot, self.include = snapshot, include or []
        self.max_bytes = MAX_BYTES if max_megabytes is None else 1e6 * max_megabytes
        if any(not each or os.path.isabs(each) or ".." in each for each in self.include):
            raise UsageError("callbacks.provenance.include takes patterns inside the project.")

    def on_fit_start(self, context: Context) -> None:
        if not (context.folder and context.is_main):
            return
        folder, first = context.folder, _earlier_record(context.folder / "provenance.json")
        later = first.pop("continued", [])
        self._earlier = [each for each in (first, *later) if each and isinstance(each, dict)]
        self._listing = sources.list_project([folder, lookup(context.config, "paths.data_dir")])
        self._record = _describe(context, self._listing) | self._write_settings(context, folder)
        self._taken = None
        self._write(folder)

    def on_save(self, context: Context) -> None:
        """A step may have imported further modules."""
        if context.folder and self._taken:
            snapshot.read_imported()
            if self._imported != snapshot.imported:
                self._write(context.folder)

    on_result = on_save

    def _write_settings(self, context: Context, folder: Path) -> dict[str, str]:
        text = packages.requirements()
        name = f"requirements-{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
        first = folder / "requirements.txt"
        if not self._earlier or (first.is_file() and first.read_bytes() == text.encode()):
            name = first.name
        write_text(folder / name, text)
        if not {"_target_", "choices"} <= context.config.keys():  # a script's
            return {"requirements": name}
        config = f"starts/{len(self._earlier) + 1}.yaml"
        own_folder(folder / "starts", keep="*.yaml")
        write_text(folder / config, as_yaml(context.config))
        return {"requirements": name, "config": config}

    def _write(self, folder: Path) -> None:
        if self.snapshot:
            self._record |= self._copy_source(folder)
        first, *later = [*self._earlier, self._record]
        write_json(folder / "provenance.json", {**first, "continued": later} if later else first)

    def _copy_source(self, folder: Path) -> dict[str, Any]:
        snapshot.read_imported()
        self._imported, earlier = dict(snapshot.imported), self._taken or Snapshot({}, {}, [])
        self._taken = taken = snapshot.take(
            self._listing, self.include, self.max_bytes, earlier.files
        )
        if taken.missed != earlier.missed:
            _warn_of_missed(taken)
        source_hash = digest(taken.files)
        return {
            "source": self._store(taken.files, source_hash, folder),
            "source_hash": source_hash,
            "project": self._listing.root,
            "python_path": _python_path(taken.files),
            "left_out": taken.left_out,
        }

    def _store(self, files: dict[str, bytes], source_hash: str, folder: Path) -> str:
        """Returns the name of the snapshot's folder, which replaces this start's former one."""
        earlier = {str(each.get("source")): each.get("source_hash") for each in self._earlier}
        if source_hash == self._record.get("source_hash"):
            return self._record["source"]
        if (former := self._record.get("source")) and former not in earlier:
            remove(folder / former)
        is_free = not os.path.lexists(folder / "code")
        name = "code" if is_free or earlier.get("code") == source_hash else f"code-{source_hash}"
        if not (folder / name).exists():
            remove(folder / name)  # A job that has left its sweep has a link to nothing.
            is_job = (folder.parent / "multirun.yaml").exists()
            if not (is_job and _share(files, folder / name, f"code-{source_hash}")):
                _write_files(files, folder / name)
        return name


def _earlier_record(path: Path) -> dict[str, Any]:
    """Empty if the file holds anything else: it may be a link to a private one."""
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
        if isinstance(record, dict) and {"command", "packages"} <= record.keys():
            return record if isinstance(record.get("continued", []), list) else {}
    return {}


def describe_machine(context: Context) -> dict[str, Any]:
    installed = packages.versions(packages.requirements())
    versions = {"python": platform.python_version()}
    versions |= {name: installed[name] for name in PACKAGES if name in installed}
    device = next(context.task.parameters()).device
    return {
        "packages": versions,
        "hardware": {
            "host": platform.node(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
            "cores": os.cpu_count(),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        },
        "processes": context.world_size,
        "threads": torch.get_num_threads(),
    }


def _describe(context: Context, listing: sources.Listing) -> dict[str, Any]:
    return {
        "command": shlex.join(sys.argv),
        "directory": os.getcwd(),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "git": listing.git,
        **describe_machine(context),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "parent_checkpoint": str(context.parent) if context.parent else None,
        "weights_path": context.config.get("weights_path"),
        "first_step": context.progress.step,
        "first_after": _latest_event(context),
        "data": fingerprint(context.data, context.config),
    }


def _latest_event(context: Context) -> str:
    """What the start before this one had completed last."""
    progress = context.progress
    if progress.epoch_done:
        return "epoch"
    return "validation" if progress.validated_step == progress.step else "update"


def _python_path(files: dict[str, bytes]) -> list[str]:
    """Returns the snapshot's folders that modules came from."""
    root, folders = sources.ROOT, {"./", *sources.folders_of(files)}
    entries = [path for path in map(Path.resolve, map(Path, sys.path)) if path.is_relative_to(root)]
    inner = [*(each.relative_to(root).as_posix() for each in entries), snapshot.EXTERNAL]
    return [name for name in dict.fromkeys(inner) if f"{name}/" in folders]


def _share(files: dict[str, bytes], link: Path, name: str) -> bool:
    """Links to a sweep's one copy of these files. False if the filesystem has no links."""
    own_folder(shared := link.parents[1] / name)
    try:
        if not shared.exists():
            _write_files(files, shared)
    except SystemFault:
        if not shared.exists():  # Otherwise a job beside this one was faster.
            raise
    with suppress(OSError):
        link.symlink_to(Path("..", name), target_is_directory=True)
    return link.exists()


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    with replacing(folder) as copy:
        for inner in {"", *map(os.path.dirname, files)}:
            (copy / inner).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (copy / name).write_bytes(content)


def _warn_of_missed(taken: Snapshot) -> None:
    reasons = {name: taken.left_out.get(name, sources.IGNORED) for name in taken.missed}
    if large := [name for name, reason in reasons.items() if reason == TOO_LARGE]:
        log.warning(
            "The snapshot is at its limit, and lacks %s. To keep all, raise "
            "callbacks.provenance.max_megabytes.",
            list_some(large),
        )
    if others := [f"{name} ({why})" for name, why in reasons.items() if why != TOO_LARGE]:
        log.warning(
            "The snapshot lacks code that this run imports: %s. What is fit to share, list in "
            "callbacks.provenance.include.",
            list_some(others),
        )
