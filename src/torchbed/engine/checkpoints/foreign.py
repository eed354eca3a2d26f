"""The weights in another program's file, read without running its code."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from torchbed.utils.errors import UsageError


class _Ignored:
    """Stands in for each class and function that the file names, and does nothing."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _AsDict:
    """The same for a dict of another class: torch puts items only into a plain one."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """From a safetensors file, a state dict, or a dict that holds some, as Lightning saves."""
    try:
        saved = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle(path)
    except Exception:  # what a damaged pickle raises has no limit
        saved = None
    if isinstance(saved, dict) and isinstance(saved.get("state_dict"), dict):
        saved = saved["state_dict"]
    if not (isinstance(saved, dict) and (weights := _tensors_in(saved))):
        raise UsageError(
            f"{path} is no checkpoint, state dict or .safetensors file that loads safely. It may "
            "be damaged, or a whole model: then save its state_dict() instead."
        )
    return weights


def _unpickle(path: Path) -> Any:
    """Hyperparameters and callbacks' states beside the weights may hold any object."""
    is_archive = zipfile.is_zipfile(path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
    stand_ins = [(_AsDict if name.lower().endswith("dict") else _Ignored, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)


def _tensors_in(saved: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    weights = {}
    for name, value in saved.items():
        if isinstance(value, Tensor):
            weights[f"{prefix}{name}"] = value.detach()
        elif isinstance(value, dict) and "param_groups" not in value:  # as an optimizer's has
            weights |= _tensors_in(value, f"{prefix}{name}.")
    return weights
