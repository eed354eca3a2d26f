"""The weights in another program's file, read without running its code."""

import pickle
import zipfile
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from torchbed.engine.states import without_registered_classes
from torchbed.utils.errors import UsageError

_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _Ignored:
    """Stands in for each class and function that the file names, and does nothing."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _AsDict:
    """The same for a dict of another class: torch puts items only into a plain one."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _stand_in(name: str) -> type:
    return _AsDict if name.lower().endswith("dict") else _Ignored


class _OnlyTensors(pickle.Unpickler):
    """It imports nothing, and each callable that it gives is new, so a file alters no other."""

    def __init__(self, file: BufferedReader, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin-1")  # Python 2 wrote many such files.
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        if name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda flat, offset, size, stride, *_: flat.as_strided(size, stride, offset)
        if name == "_rebuild_parameter":
            return lambda tensor, *_: tensor
        return type("StandIn", (_stand_in(name),), {})

    def persistent_load(self, description: Any) -> Tensor:
        _, dtype, key, _, length, view = description
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError  # Only torch before 0.4 had views of storages.
        return self.storages[key]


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
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return _read_old_format(file)
    with without_registered_classes():
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [(_stand_in(name), name) for name in names]
        with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _read_old_format(file: BufferedReader) -> Any:
    """That of torch before 1.6, which torch 2.16 no longer reads with `weights_only`.

    It has three pickles as a header, the saved object, the keys of its storages, and their bytes.
    """
    storages: dict[str, Tensor] = {}
    *_, saved, keys = (_OnlyTensors(file, storages).load() for _ in range(5))
    for key in keys:
        file.read(8)  # These bytes repeat the length.
        memory = storages.pop(key).view(torch.uint8).numpy()
        if file.readinto(memory.data) != len(memory):
            raise EOFError
    return None if storages else saved


def _tensors_in(saved: dict[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    weights = {}
    for name, value in saved.items():
        if isinstance(value, Tensor):
            weights[f"{prefix}{name}"] = value.detach()
        elif isinstance(value, dict) and "param_groups" not in value:  # as an optimizer's has
            weights |= _tensors_in(value, f"{prefix}{name}.")
    return weights
