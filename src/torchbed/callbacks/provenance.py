import hashlib
import json
import os
import platform
import shlex
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from torchbed.engine import Callback, Context
from torchbed.utils import sources
from torchbed.utils.files import replacing, write_json
from torchbed.utils.links import own_folder
from torchbed.utils.nested import flatten

PACKAGES = ("torchbed", "torch", "torchvision", "torchmetrics", "numpy", "pillow", "hydra-core")


class Provenance(Callback):
    """Writes `provenance.json` and copies the source into `code/`.

    A continued run adds an entry under `continued`, and another copy if the source has changed.
    """

    def __init__(self, snapshot: bool = True) -> None:
        self.snapshot = snapshot

    def on_fit_start(self, context: Context) -> None:
        if not (context.folder and context.is_main):
            return
        path, record = context.folder / "provenance.json", _describe(context)
        first = _earlier_record(path)
        if self.snapshot:
            record |= _copy_source(context, context.folder, first.get("source_hash"))
        continued = [*first.get("continued", []), record]
        write_json(path, {**first, "continued": continued} if first else record)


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
    device = next(context.task.parameters()).device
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
        "parent_checkpoint": str(context.parent) if context.parent else None,
        "weights_path": context.config.get("weights_path"),
        "first_step": context.progress.step,
    }


def _copy_source(context: Context, folder: Path, first_hash: str | None) -> dict[str, str]:
    config = flatten(context.config)
    targets = [value for key, value in config.items() if key.endswith("_target_")]
    files = sources.collect(targets, skipped=[folder, config.get("paths.data_dir")])
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]
    is_first = first_hash == digest or not (folder / "code").exists()
    name = "code" if is_first else f"code-{digest}"
    if not (folder / name).exists():
        own_folder(folder / name)
        with replacing(folder / name) as copy:
            for inner in {os.path.dirname(relative) for relative in files}:
                (copy / inner).mkdir(parents=True, exist_ok=True)
            for relative, content in files.items():
                (copy / relative).write_bytes(content)
    return {"source": name, "source_hash": digest}
