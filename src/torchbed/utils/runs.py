"""Reads a run's folder. `docs/formats.md` describes its files."""

import csv
import filecmp
import io
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from torchbed import migrate
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import load_yaml

REPRODUCTION = "reproduction"  # the name of the callback that marks a run of torchbed-reproduce

_RUN_FILES = ("result.json", "config.yaml", "metrics.csv", "checkpoints")
_RESULT_TYPES: dict[str, Any] = {
    "status": str,
    "metrics": dict,
    "optimized_metric": str | None,
    "files": list,
}
# PyYAML raises the last three for a tag that doesn't fit its value.
_UNREADABLE = (
    *(OSError, ValueError, RecursionError, yaml.YAMLError),
    *(LookupError, AttributeError, TypeError),
)


class Run:
    """A run's folder, finished or not. Each attribute reads its file anew, without torch."""

    def __init__(self, folder: str | os.PathLike[str], missing_ok: bool = False) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        if not missing_ok and not any((self.folder / name).exists() for name in _RUN_FILES):
            inner = next(self.folder.glob("*/result.json"), None)
            advice = f"Did you mean {inner.parent}?" if inner else "A run prints its folder."
            raise UsageError(f"{self.folder} is not a run's folder. {advice}")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml` as plain values. Empty for a run that a script made."""
        return migrate.config(self.read("config.yaml"))

    @property
    def result(self) -> dict[str, Any]:
        """`result.json`: the status, the final metrics and more. Empty until the run starts."""
        return self.read("result.json")

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, each with `step`, `epoch` and what was logged then."""
        return list(self.iter_metrics())

    @property
    def checkpoints(self) -> dict[str, Path]:
        """The checkpoints by name: "best", "last" and the like of "epoch_003-step_000120"."""
        return {path.stem: path for path in sorted(self.folder.glob("checkpoints/*.ckpt"))}

    @property
    def starts(self) -> list[dict[str, Any]]:
        """What `provenance.json` has recorded of each start."""
        first = self.read("provenance.json")
        later = first.pop("continued", [])
        starts = [first, *later] if isinstance(later, list) else [first]
        return [start for start in starts if start and isinstance(start, dict)]

    def read(self, name: str) -> dict[str, Any]:
        """One of the run's YAML or JSON files, as it stands. Empty if it is missing."""
        path = self.folder / name
        if not path.is_file():
            return {}
        try:
            content = json.loads(path.read_bytes()) if path.suffix == ".json" else load_yaml(path)
            if not isinstance(content, dict):
                raise ValueError("it holds no keys")
            if name == "result.json":
                _check_result(content)
        except _UNREADABLE as error:
            problem = " ".join(str(error).split())[:200]
            raise UsageError(f"{path} is damaged: {problem}. Restore it, or delete it.") from None
        return content

    def iter_metrics(self) -> Iterator[dict[str, float]]:
        """Yields the rows of `metrics`, and raises at the first damaged one."""
        path = self.folder / "metrics.csv"
        if not path.is_file():
            return
        line = 1
        try:
            text = path.read_text(encoding="utf-8-sig")
            rows = csv.reader(io.StringIO(text))
            header = next(rows, [])
            if header[:2] != ["step", "epoch"]:
                raise ValueError(
                    "the header must start with step,epoch and have commas between names"
                )
            last_line = text.count("\n") + 1  # unless a line end follows it
            for row in rows:
                line = rows.line_num
                is_cut_off = line == last_line and len(row) < len(header)  # by a kill
                if any(row) and not is_cut_off:
                    yield _parse_row(header, row)
        except (OSError, ValueError, csv.Error) as error:
            raise UsageError(f"{path}, line {line}: {error}. Restore the file.") from None


def _parse_row(header: list[str], row: list[str]) -> dict[str, float]:
    if len(row) != len(header):
        raise ValueError(f"{len(row)} values for {len(header)} columns")
    values = {name: float(cell) for name, cell in zip(header, row, strict=True) if cell}
    counts = {name: values[name] for name in header[:2] if name in values}
    return values | {name: int(count) for name, count in counts.items() if count.is_integer()}


def holds_runs(folder: Path) -> bool:
    """Whether it is no run, but has runs or sweeps in it."""
    if any(os.path.exists(folder / name) for name in _RUN_FILES):
        return False
    return any(folder.glob("*/result.json")) or any(folder.glob("*/multirun.yaml"))


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.ckpt"


def find_checkpoint(run: Path, prefer: str) -> Path:
    """A checkpoint's own path, or for a run's folder its `prefer`red one, else its last."""
    if run.is_file():
        return run
    if not run.is_dir():
        raise UsageError(f"{run} does not exist. Give a run folder or a checkpoint file.")
    saved = Run(run.parent if run.name == "checkpoints" else run, missing_ok=True).checkpoints
    if path := saved.get(prefer) or saved.get("last"):
        return path
    advice = "Give the folder of a run that has saved one, or repeat the run's command."
    if saved:
        advice = f"Try {max(saved.values())}, or start a new run from it with weights_path."
    raise UsageError(f"{run} has no last.ckpt. {advice}")


def real_path(checkpoint: Path) -> Path:
    """Without links, but for those within a run: they must not make another folder the run."""
    if (folder := run_folder_of(checkpoint)) and checkpoint.name != "..":
        return folder.resolve() / "checkpoints" / checkpoint.name
    return checkpoint.resolve()


def run_folder_of(checkpoint: Path) -> Path | None:
    return checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None


def is_newest(checkpoint: Path, folder: Path) -> bool:
    """Whether the file is the folder's `last.ckpt`, under whatever name."""
    last = checkpoint_path(folder, "last")
    return last.is_file() and (last.samefile(checkpoint) or filecmp.cmp(last, checkpoint, False))


def _check_result(result: dict[str, Any]) -> None:
    for key, kind in _RESULT_TYPES.items():
        if key in result and not isinstance(result[key], kind):
            raise ValueError(f"{key} has the wrong type")
    for name, score in result.get("metrics", {}).items():
        is_number = type(score) is float or (type(score) is int and abs(score) < sys.float_info.max)
        if not (is_number or score is None):
            raise ValueError(f"{name} is no number")
