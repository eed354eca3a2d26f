"""Reads a run's folder. `docs/formats.md` describes its files."""

import csv
import filecmp
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from torchbed import migrate
from torchbed.utils.errors import UsageError
from torchbed.utils.limits import SAFE_LOADER, read_bounded_yaml
from torchbed.utils.text import decode, printable

REPRODUCTION = "reproduction"  # the name of the callback that marks a run of torchbed-reproduce

_RUN_FILES = ("result.json", "config.yaml", "metrics.csv", "checkpoints")
_RESULT_TYPES: dict[str, Any] = {
    "status": str,
    "metrics": dict,
    "optimized_metric": str | None,
    "files": list,
}


class Run:
    """A run's folder, finished or not. Each attribute reads its file anew, without torch."""

    def __init__(self, folder: str | os.PathLike[str], missing_ok: bool = False) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        if not missing_ok and not any((self.folder / name).exists() for name in _RUN_FILES):
            inner = next(self.folder.glob("*/result.json"), None)
            advice = f"Did you mean {inner.parent}?" if inner else "A run prints its folder."
            raise UsageError(printable(f"{self.folder} is not a run's folder. {advice}"))

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def config(self) -> dict[str, Any]:
        """`config.yaml` as plain values. Empty for a run that a script made."""
        return read_config(self.folder) or {}

    @property
    def result(self) -> dict[str, Any]:
        """`result.json`: the status, the final metrics and more. Empty until the run starts."""
        return read_result(self.folder) or {}

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The rows of `metrics.csv`, each with `step`, `epoch` and what was logged then."""
        return list(self.iter_metrics())

    @property
    def checkpoints(self) -> dict[str, Path]:
        """The checkpoints by name: "best", "last" and the like of "epoch_003-step_000120"."""
        return {path.stem: path for path in sorted(self.folder.glob("checkpoints/*.ckpt"))}

    @property
    def composed_config(self) -> dict[str, Any]:
        """The first start's config, with its interpolations as text."""
        return read_mapping(self.folder / ".hydra/config.yaml") or {}

    @property
    def roles_and_defaults(self) -> dict[str, Any]:
        """`keys.yaml`: the roles and defaults of the config's keys. Empty if it is missing."""
        return read_mapping(self.folder / "keys.yaml") or {}

    @property
    def hydra_config(self) -> dict[str, Any]:
        """The first start's `hydra` settings, with its overrides and its working directory."""
        return (read_mapping(self.folder / ".hydra/hydra.yaml") or {}).get("hydra") or {}

    @property
    def starts(self) -> list[dict[str, Any]]:
        """What `provenance.json` has recorded of each start."""
        first = _read(self.folder / "provenance.json", _parse_json)
        later = first.pop("continued", []) if first else []
        starts = [first, *later] if isinstance(later, list) else [first]
        return [start for start in starts if isinstance(start, dict)]

    @property
    def source_hashes(self) -> set[str]:
        """The hash of the code at each start. Empty where that was not recorded."""
        with suppress(UsageError, KeyError, TypeError):
            return {start["source_hash"] for start in self.starts}
        return set()

    def iter_metrics(self) -> Iterator[dict[str, float]]:
        """Yields the rows of `metrics`, and raises at the first damaged one."""
        path = self.folder / "metrics.csv"
        if not path.is_file():
            return
        line = 1
        try:
            text = decode(path.read_bytes())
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
            raise UsageError(
                f"{printable(path)}, line {line}: {printable(error)}. Restore the file."
            ) from None


def _parse_row(header: list[str], row: list[str]) -> dict[str, float]:
    if len(row) != len(header):
        raise ValueError(f"{len(row)} values for {len(header)} columns")
    values = {name: float(cell) for name, cell in zip(header, row, strict=True) if cell}
    counts = {name: values[name] for name in header[:2] if name in values}
    return values | {name: int(count) for name, count in counts.items() if count.is_integer()}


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
    advice = f"Try {max(saved.values())}." if saved else "Is it a run's folder?"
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


def read_mapping(path: Path) -> dict[str, Any] | None:
    """One of a run's YAML files, as it stands."""
    return _read(path, _parse_yaml)


def read_config(folder: Path) -> dict[str, Any] | None:
    """No interpolation in it is evaluated."""
    config = read_mapping(folder / "config.yaml")
    return config and migrate.config(config)


def read_result(folder: Path) -> dict[str, Any] | None:
    return _read(folder / "result.json", _parse_result)


def _parse_yaml(path: Path) -> Any:
    text = read_bounded_yaml(path)
    try:
        return yaml.load(text, SAFE_LOADER)
    except (LookupError, AttributeError, TypeError) as error:  # a tag that doesn't fit its value
        raise ValueError(error) from error


def _parse_json(path: Path) -> Any:
    return json.loads(decode(path.read_bytes()))


def _parse_result(path: Path) -> Any:
    result = _parse_json(path)
    entries = result if isinstance(result, dict) else {}
    for key, kind in _RESULT_TYPES.items():
        if key in entries and not isinstance(entries[key], kind):
            raise ValueError(f"{key} has the wrong type")
    for name, score in entries.get("metrics", {}).items():
        is_number = type(score) is float or (type(score) is int and abs(score) < sys.float_info.max)
        if not (is_number or score is None):
            raise ValueError(f"{name} is no number")
    return result


def _read(path: Path, parse: Callable[[Path], Any]) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        if isinstance(content := parse(path), dict):
            return content
        problem = "it holds no keys"
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        problem = printable(" ".join(str(error).split())[:200])
    raise UsageError(f"{path} is damaged: {problem}. Restore it, or delete it.")
