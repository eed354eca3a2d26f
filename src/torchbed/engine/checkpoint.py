"""Checkpoint files: writing them whole, reading them safely, and taking their weights."""

import logging
import os
import pickle
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.contracts import Task
from torchbed.utils.errors import UsageError
from torchbed.utils.files import replacing
from torchbed.utils.nested import nodes
from torchbed.utils.runs import find_checkpoint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REVISION = 1  # of what is written in that format; `_migrate` brings older files up to it
_KEYS = {"format_version", "config", "state_dict", "epoch", "global_step"}

Checkpoint = dict[str, Any]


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
            raise UsageError(
                f"A state_dict holds {', '.join(unsafe)}, which a checkpoint can't load safely. "
                "Keep only tensors and plain Python values in it."
            )
    log.debug("Saved step %d to %s", checkpoint["global_step"], path)


def read(run: str | Path, prefer: str = "best") -> Checkpoint:
    """Reads a checkpoint file, or a run folder's "best" or "last"."""
    path = find_checkpoint(Path(run), prefer)
    try:
        return _load(path)
    except UsageError as error:
        others = sorted(path.parent.glob("*.ckpt"), key=os.path.getmtime, reverse=True)
        intact = next((other for other in others if other != path and _loads(other)), None)
        raise UsageError(f"{error} {intact} is intact." if intact else error) from None


def _load(path: Path) -> Checkpoint:
    foreign = UsageError(f"{path} is not a torchbed checkpoint.")
    damaged = UsageError(f"{path} is truncated or damaged.")
    try:
        with path.open("rb") as file:
            if not b"PK\x03\x04".startswith(file.read(4)):
                raise foreign
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load doesn't compare the checksums
                raise damaged
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        raise damaged from None
    except (pickle.UnpicklingError, RuntimeError):
        raise foreign from None
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from None
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has the newer format {version}, and this torchbed reads up to "
            f"{FORMAT_VERSION}. Update torchbed."
        )
    if version != FORMAT_VERSION or not checkpoint.keys() >= _KEYS:
        raise foreign
    return _migrate(checkpoint)


def _migrate(checkpoint: Checkpoint) -> Checkpoint:
    if "revision" not in checkpoint:  # such a file has every Counter's values doubled
        found = nodes([checkpoint.get("state"), checkpoint.get("ranks")])
        for counter in [node for _, node in found if isinstance(node, Counter)]:
            for key, count in counter.items():
                counter[key] = count // 2 if isinstance(count, int) else count / 2
    return checkpoint


def _loads(path: Path) -> bool:
    try:
        return bool(_load(path))
    except UsageError:
        return False


def load_weights(task: Task, weights: dict[str, Any]) -> None:
    """Loads all of the weights, or explains why they don't fit."""
    own = task.state_dict()
    unfit = [name for name in own | weights if not _fits(own.get(name), weights.get(name))]
    if unfit:
        raise UsageError(
            f"The checkpoint doesn't fit this model ({_some(unfit)}). Keep the model's settings, "
            "or start a new run from the parts that fit with weights_path=..."
        )
    overlay_weights(task, weights)


def overlay_weights(task: Task, weights: Mapping[str, Any]) -> None:
    own = task.state_dict()  # it carries the modules' versions, without which some won't load
    own.update(weights)
    task.load_state_dict(own)


def adopt_weights(task: Task, run: str | Path) -> None:
    """Loads the weights that fit. The rest, such as a head of another size, stay as they are."""
    own, weights = task.state_dict(), read(run)["state_dict"]
    fitting = {name: weights[name] for name in own if _fits(own[name], weights.get(name))}
    sizes = {name: parameter.numel() for name, parameter in task.named_parameters()}
    found = [size for name, size in sizes.items() if name in fitting]
    if 2 * len(found) < len(sizes) and 2 * sum(found) < sum(sizes.values()):
        raise UsageError(
            f"weights_path={run} hardly matches this model: {len(found)} of its {len(sizes)} "
            "tensors fit. Choose the model that the run used."
        )
    overlay_weights(task, fitting)
    fresh = [name for name in own if name not in fitting]
    log.info("Took the weights of %s. Re-initialised: %s", run, ", ".join(fresh) or "nothing")


def _fits(own: Any, other: Any) -> bool:
    if isinstance(own, Tensor) and isinstance(other, Tensor):
        return torch.nn.parameter.is_lazy(own) or own.shape == other.shape
    return (own is None) == (other is None)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
