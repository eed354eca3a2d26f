import hashlib
import json
import logging
import os
import platform
import shlex
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import yaml

from torchbed.data.fingerprint import fingerprint
from torchbed.engine import Callback, Context, Role, UsageError
from torchbed.utils import imports, packages, sources
from torchbed.utils.files import replacing, write_json, write_text
from torchbed.utils.hints import Amount
from torchbed.utils.links import own_folder
from torchbed.utils.nested import lookup
from torchbed.utils.snapshot import EXTERNAL, IGNORED, TOO_LARGE, Snapshot, digest
from torchbed.utils.text import list_some, printable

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

    _as_read: dict[str, bytes] | None = None  # the files as imported, when the snapshot was taken

    def __init__(
        self,
        snapshot: bool = True,
        include: Annotated[list[str] | None, Role.NEUTRAL, Role.LOCAL] = None,
        max_megabytes: Annotated[Amount | None, Role.NEUTRAL, Role.LOCAL] = None,
    ) -> None:
        self.snapshot, self.include = snapshot, include or []
        self.max_bytes = sources.MAX_BYTES if max_megabytes is None else 1e6 * max_megabytes
        if any(not each or os.path.isabs(each) or ".." in each for each in self.include):
            raise UsageError("callbacks.provenance.include takes patterns inside the project.")

    def on_fit_start(self, context: Context) -> None:
        if not (context.folder and context.is_main):
            return
        folder, first = context.folder, _earlier_record(context.folder / "provenance.json")
        later = first.pop("continued", [])
        self._earlier = [each for each in (first, *later) if each and isinstance(each, dict)]
        self._record = _describe(context) | self._write_settings(context, folder)
        self._snapshot, self._as_read = Snapshot(), None
        self._write(context, folder)

    def on_save(self, context: Context) -> None:
        """A step may have imported further modules."""
        if context.folder and self._as_read and self._as_read != imports.as_read:
            self._write(context, context.folder)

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
        write_text(folder / config, yaml.safe_dump(context.config, sort_keys=False))
        return {"requirements": name, "config": config}

    def _write(self, context: Context, folder: Path) -> None:
        if self.snapshot:
            self._record |= self._copy_source(context, folder)
        first, *later = [*self._earlier, self._record]
        write_json(folder / "provenance.json", {**first, "continued": later} if later else first)

    def _copy_source(self, context: Context, folder: Path) -> dict[str, Any]:
        skipped = [folder, lookup(context.config, "paths.data_dir")]
        taken = sources.take_snapshot(skipped, self.include, self.max_bytes)
        if self._as_read:
            taken.files = _amended(self._snapshot.files, taken.files, self._as_read)
        if taken.missed != self._snapshot.missed:
            _warn_of_missed(taken)
        self._snapshot, self._as_read = taken, dict(imports.as_read)

        source_hash, former = digest(taken.files), self._record.get("source")
        if source_hash == self._record.get("source_hash"):
            name = str(former)
        else:
            name = self._place_for(source_hash, folder, former)
            if not (folder / name).exists():
                _write_files(taken.files, folder / name)
        where = {"project": str(sources.ROOT), "python_path": taken.python_path}
        return {"source": name, "source_hash": source_hash, **where, "left_out": taken.left_out}

    def _place_for(self, source_hash: str, folder: Path, former: str | None) -> str:
        """The name of the snapshot's folder. It takes the place of this start's `former` one."""
        earlier = {str(each.get("source")): each.get("source_hash") for each in self._earlier}
        if former and former not in earlier:
            shutil.rmtree(folder / former, ignore_errors=True)
        is_first = earlier.get("code") == source_hash or not (folder / "code").exists()
        return "code" if is_first else f"code-{source_hash}"


def _earlier_record(path: Path) -> dict[str, Any]:
    """Empty if the file holds anything else: it may be a link to a private one."""
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else None
        if isinstance(record, dict) and {"command", "packages"} <= record.keys():
            return record if isinstance(record.get("continued", []), list) else {}
    return {}


def _describe(context: Context) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    device, progress = next(context.task.parameters()).device, context.progress
    return {
        "command": shlex.join(sys.argv),
        "directory": os.getcwd(),
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "git": sources.git_state(),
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
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "parent_checkpoint": str(context.parent) if context.parent else None,
        "weights_path": context.config.get("weights_path"),
        "first_step": progress.step,
        "first_after": _latest_event(context),
        "data": fingerprint(context.data, context.config),
    }


def _latest_event(context: Context) -> str:
    """What the start before this one had completed last."""
    progress = context.progress
    if progress.epoch_done:
        return "epoch"
    return "validation" if progress.validated_step == progress.step else "update"


def _amended(
    before: dict[str, bytes], now: dict[str, bytes], read_before: dict[str, bytes]
) -> dict[str, bytes]:
    """Adds what was imported since, with its packages' data. Other edits have not run."""
    read_since = {text for path, text in imports.as_read.items() if text != read_before.get(path)}
    external = {name: text for name, text in now.items() if name.startswith(f"{EXTERNAL}/")}
    return external | before | {name: text for name, text in now.items() if text in read_since}


def _write_files(files: dict[str, bytes], folder: Path) -> None:
    own_folder(folder)
    with replacing(folder) as copy:
        for inner in {"", *map(os.path.dirname, files)}:
            (copy / inner).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (copy / name).write_bytes(content)


def _warn_of_missed(snapshot: Snapshot) -> None:
    reasons = {name: snapshot.left_out.get(name, IGNORED) for name in snapshot.missed}
    if large := [name for name, reason in reasons.items() if reason == TOO_LARGE]:
        log.warning(
            "The snapshot is at its limit, and lacks %s. To keep all, raise "
            "callbacks.provenance.max_megabytes.",
            printable(list_some(large)),
        )
    if others := [f"{name} ({why})" for name, why in reasons.items() if why != TOO_LARGE]:
        log.warning(
            "The snapshot lacks code that this run imports: %s. What is fit to share, list in "
            "callbacks.provenance.include.",
            printable(list_some(others)),
        )
