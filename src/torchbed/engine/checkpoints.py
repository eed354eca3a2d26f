"""Checkpoint files: written atomically, and read without running code.

The trainer writes `last.ckpt`, and callbacks give that file more names, such as `best.ckpt`.
"""

import codecs
import json
import logging
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchbed import extras, migrate
from torchbed.engine.containers import detached, on_host
from torchbed.engine.distributed import Ranks
from torchbed.engine.states import unpack_numpy, unsaveable
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import link, replacing
from torchbed.utils.runs import checkpoint_path, find_checkpoint, is_newest, real_path

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Such a checkpoint is one file. Later versions are an index to more files.
REVISION = 2  # It counts changes within the format, which `migrate.py` applies to older files.
_REQUIRED_KEYS = {"format_version", "config", "state_dict", "epoch", "global_step"}

Checkpoint = dict[str, Any]
Fetch = Callable[[Any], Any]  # `fetch`, or a strategy's that reads only this rank's share


class ForeignFile(UsageError):
    """Some other program wrote it."""


class Storage:
    """How a strategy's ranks write and read checkpoints. Here, the main rank writes one file.

    Every rank calls each method, so a subclass may communicate in them.
    """

    version = FORMAT_VERSION

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.writes = ranks.is_main  # whether this rank has a part in a checkpoint

    def check_folder(self, folder: Path, marker: Path | None) -> None:
        """Called before a fit that will save. The main rank has just written the `marker`."""

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Called on the ranks that write, with the parts' states."""

    def writer(self, checkpoint: Checkpoint, path: Path) -> Callable[[], None]:
        """Returns what this rank has to do, which a thread may run."""
        return partial(write, on_host(checkpoint), path) if self.writes else lambda: None

    def read(self, path: Path) -> Checkpoint:
        """The checkpoint that a fit continues. Its parts go through `fetch` before their use."""
        return read(path)

    def fetch(self, state: Any, parameters: Mapping[Any, Tensor] | None = None) -> Any:
        """This rank's copy of a part. `parameters` has those that the part's keys may name."""
        return fetch(state)

    def read_weights(self, path: Path) -> dict[str, Any]:
        """The weights for evaluation. Only the main rank need see the file."""
        saved = read(path, lazily=True) if self.ranks.is_main else {}
        return self.ranks.broadcast_weights(fetch(saved.get("state_dict", {})))


def write(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as temporary:
        with temporary.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # torch buries a full disk under a failed attempt to close its archive.
                raise error.__context__ or error from None
            file.flush()
            os.fsync(file.fileno())
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
            raise unsaveable("A state_dict", unsafe)
    log.debug("Saved step %d to %s", checkpoint["global_step"], path)


def read(run: str | Path, prefer: str = "best", lazily: bool = False) -> Checkpoint:
    """Reads a checkpoint file, or a run folder's "best" or "last".

    `lazily` leaves the weights and the state on disk: pass what is needed of them to `fetch`. A
    tensor of format 1 is then mapped from the file, so copy it if it is to be kept.
    """
    path = find_checkpoint(Path(run), prefer)
    try:
        return _load(path, lazily)
    except SystemFault:
        raise
    except UsageError as error:
        others = sorted(path.parent.glob("*.ckpt"), key=os.path.getmtime, reverse=True)
        intact = next((other for other in others if other != path and _is_intact(other)), None)
        raise type(error)(f"{error} {intact} is intact." if intact else error) from None


def read_trained(run: str | Path, lazily: bool = False) -> Checkpoint:
    """Reads a checkpoint to evaluate: a file, or a run folder's best."""
    checkpoint = read(run, lazily=lazily)
    if not checkpoint["global_step"] and not checkpoint["config"].get("weights_path"):
        raise UsageError(f"{run} was saved before its first update. Continue the run first.")
    return checkpoint


def fetch(tree: Any) -> Any:
    """Reads the tensors that `read` has left on disk."""
    for function in _of_formats("fetch"):
        tree = function(tree)
    return unpack_numpy(tree)


@cache
def index_formats() -> list[ModuleType]:
    """The extras' formats. Such a checkpoint is a JSON index to files that hold its tensors."""
    return extras.modules("checkpoint_format")


def _of_formats(name: str) -> list[Any]:
    """Returns each format's function of this name. A format that no fit writes needs none."""
    return [getattr(each, name) for each in index_formats() if hasattr(each, name)]


def _load(path: Path, lazily: bool) -> Checkpoint:
    foreign = ForeignFile(f"{path} is not a torchbed checkpoint.")
    try:
        with path.open("rb") as file:
            start = file.read(16)
        is_index = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
        if not (is_index or b"PK\x03\x04".startswith(start[:4])):
            raise foreign
        checkpoint = json.loads(path.read_bytes()) if is_index else _load_archive(path, lazily)
        version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            reader = _index_format(path, version)
            if not is_index:
                raise foreign
            checkpoint = reader.open_index(path, checkpoint)
        elif is_index or version != FORMAT_VERSION:
            raise foreign
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        raise UsageError(f"{path} is truncated or damaged.") from None
    except (pickle.UnpicklingError, LookupError, TypeError):
        raise foreign from None
    except (RuntimeError, MemoryError) as error:  # The file is sound, so memory has run out.
        reason = str(error).partition("\n")[0] or "out of memory"
        raise SystemFault(f"Could not load {path}: {reason}") from error
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from None
    if not checkpoint.keys() >= _REQUIRED_KEYS:
        raise foreign
    if not lazily:
        checkpoint = fetch(checkpoint)
    else:
        for key in checkpoint.keys() & {"spec", "split"}:
            checkpoint[key] = detached(fetch(checkpoint[key]))
    return migrate.checkpoint(checkpoint)


def _index_format(path: Path, version: int) -> ModuleType:
    for each in index_formats():
        if version == each.FORMAT_VERSION:
            return each
    extras.refuse_deleted_format(version, f"The format of {path}")
    raise UsageError(f"{path} has the newer format {version}. Update torchbed.")


def _load_archive(path: Path, lazily: bool) -> Any:
    status = path.stat()
    _check_sums(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)


@lru_cache(maxsize=1)
def _check_sums(path: Path, *version: int) -> None:
    """torch.load doesn't compare them. Cached, since a job opens its checkpoint more than once."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile
        names = {name.partition("/")[2] for name in archive.namelist()}
        if "data.pkl" not in names or "constants.pkl" in names:  # The second is TorchScript's.
            raise pickle.UnpicklingError


def _is_intact(path: Path) -> bool:
    try:
        return bool(_load(path, lazily=True))
    except UsageError:
        return False


def add_name(checkpoint: Path, folder: Path, name: str) -> None:
    """Makes the checkpoint the one called `name` in a run's folder, in one atomic step."""
    target = checkpoint_path(folder, name)
    for function in _of_formats("bring_along"):
        function(checkpoint, target)
    retire(target)
    link(checkpoint, target)


def remove(folder: Path, name: str) -> None:
    """Removes the name, if it is there. The state stays under its other names."""
    retire(path := checkpoint_path(folder, name))
    path.unlink(missing_ok=True)


def retire(path: Path) -> None:
    """Call it before a checkpoint is replaced or removed: an index leaves other files behind."""
    for function in _of_formats("retire"):
        function(path)


def remove_retired(folder: Path) -> None:
    """Removes those files, unless another name still needs them. No write may be under way."""
    for function in _of_formats("remove_retired"):
        function(folder / "checkpoints")


def find_parent(ckpt_path: str | Path | None, folder: Path | None) -> Path | None:
    """The checkpoint that a fit continues. Refuses a fit that would overwrite another run."""
    parent = real_path(find_checkpoint(Path(ckpt_path), "last")) if ckpt_path else None
    holds_run = folder and checkpoint_path(folder, "last").exists()
    if folder and holds_run and not (parent and is_newest(parent, folder)):
        raise UsageError(f"{folder} holds a run. Continue it with ckpt_path, or choose another.")
    return parent
