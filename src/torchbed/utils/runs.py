"""Where things lie in a run's folder."""

import filecmp
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from torchbed.utils.errors import UsageError
from torchbed.utils.nested import nodes
from torchbed.utils.text import decode


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.ckpt"


def find_checkpoint(run: Path, prefer: str) -> Path:
    """A file is itself. A folder means its `prefer`red checkpoint, else its last."""
    if run.is_file():
        return run
    if not run.is_dir():
        raise UsageError(f"{run} does not exist. Give a run folder or a checkpoint file.")
    folder = run.parent if run.name == "checkpoints" else run
    for name in (prefer, "last"):
        if (path := checkpoint_path(folder, name)).is_file():
            return path
    other = max(checkpoint_path(folder, "last").parent.glob("*.ckpt"), default=None)
    raise UsageError(
        f"{run} has no last.ckpt. " + (f"Try {other}." if other else "Is it a run's folder?")
    )


def run_folder_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


def is_newest(checkpoint: Path, folder: Path) -> bool:
    """Whether the file is the folder's `last.ckpt`, under whatever name."""
    last = checkpoint_path(folder, "last")
    return last.is_file() and (last.samefile(checkpoint) or filecmp.cmp(last, checkpoint, False))


def read_config(folder: Path) -> dict[str, Any] | None:
    """`config.yaml` as plain values: no interpolation in it is evaluated."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    config = _read(folder / "config.yaml", lambda text: yaml.load(text, loader))
    return config and follow_renaming(config)


def follow_renaming(config: dict[str, Any]) -> dict[str, Any]:
    """The run may be older than `make rename`."""
    old, new = (str(name).partition(".")[0] for name in (config.get("_target_"), __name__))
    for _, node in nodes(config) if old != new else ():
        if str(node.get("_target_")).startswith(f"{old}."):
            node["_target_"] = new + node["_target_"].removeprefix(old)
    return config


def read_result(folder: Path) -> dict[str, Any] | None:
    return _read(folder / "result.json", json.loads)


def read_source_hashes(folder: Path) -> set[str]:
    """Of the code at each start. Empty where that was not recorded."""
    with suppress(UsageError, KeyError, TypeError):
        first = _read(folder / "provenance.json", json.loads) or {}
        return {start["source_hash"] for start in [first, *first.get("continued", ())]}
    return set()


def _read(path: Path, parse: Callable[[str], Any]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        content = parse(decode(path.read_bytes()))
    except (OSError, ValueError, yaml.YAMLError):
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is damaged. Restore it, or delete it.")
    return content
