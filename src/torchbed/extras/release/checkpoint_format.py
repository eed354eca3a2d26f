"""Format 3: `checkpoints/best.ckpt` is a JSON index to the readable files of a release."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from torchbed.extras import tagged_json
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_json, write_text
from torchbed.utils.runs import Run, checkpoint_path
from torchbed.utils.text import as_yaml

FORMAT_VERSION = 3
WEIGHTS, OTHER_TENSORS = "model.safetensors", "state.safetensors"
CONFIG, SPEC = "config.yaml", "spec.json"


def write(checkpoint: dict[str, Any], folder: Path) -> None:
    """The weights keep their names, and tied ones are stored once."""
    files: dict[str, dict[str, Tensor]] = {WEIGHTS: {}, OTHER_TENSORS: {}}
    entries: dict[object, dict[str, Any]] = {}

    def describe(path: str, tensor: Tensor) -> dict[str, Any]:
        is_dense = tensor.layout == torch.strided
        place = (tensor.data_ptr(), tensor.stride()) if is_dense else id(tensor)
        if (identity := (place, tensor.shape, tensor.dtype)) not in entries or not tensor.numel():
            file = WEIGHTS if path.startswith("state_dict.") else OTHER_TENSORS
            key = path.removeprefix("state_dict.")
            while key in files[file]:  # {"a.b": x} and {"a": {"b": y}} have one path.
                key += "_"
            files[file][key] = tensor.detach().to_dense().clone().contiguous()
            entries[identity] = {"file": file, "key": key, "is_sparse": tensor.is_sparse}
        return entries[identity]

    # The weights come first, so that their file has each tensor that they share with the rest.
    ordered = {"state_dict": dict(checkpoint["state_dict"])} | {
        key: value for key, value in checkpoint.items() if key not in ("state_dict", "config")
    }
    tree = tagged_json.encode(ordered, "", describe)
    write_text(folder / CONFIG, as_yaml(checkpoint["config"]))
    write_text(folder / SPEC, json.dumps(tree.pop("spec"), indent=2) + "\n")
    for name in [name for name in files if files[name] or name == WEIGHTS]:
        try:
            save_file(files[name], folder / name, metadata={"format": "pt"})
        except (KeyError, ValueError) as error:
            raise UsageError(f"safetensors can't store this model's tensors: {error}") from None
        (folder / name).chmod((folder / CONFIG).stat().st_mode)  # The library makes it private.
    checksums = {name: _sha256(folder / name) for name in files if (folder / name).exists()}
    index = {"format_version": FORMAT_VERSION, "sha256": checksums, "checkpoint": tree}
    write_json(checkpoint_path(folder, "best"), index)


def open_index(path: Path, index: dict[str, Any]) -> dict[str, Any]:
    """Returns the checkpoint, whose tensors are mapped from their files."""
    run, tensors = Run(path.absolute().parents[1], missing_ok=True), {}
    names = [name for name in (WEIGHTS, OTHER_TENSORS) if name in index["sha256"]]
    for name in (CONFIG, SPEC, *names):
        if not (run.folder / name).is_file():
            raise UsageError(f"{run.folder} lacks {name}. Copy the release's whole folder.")
    for name in names:
        if _sha256(file := run.folder / name) != index["sha256"][name]:
            raise UsageError(f"{file} isn't the file that was released. Download it again.")
        try:
            tensors[name] = load_file(file)
        except SafetensorError:
            raise ValueError from None

    def find(entry: dict[str, Any]) -> Tensor:
        tensor = tensors[entry["file"]][entry["key"]]
        return tensor.to_sparse() if entry["is_sparse"] else tensor

    checkpoint = tagged_json.decode({**index["checkpoint"], "spec": run.read(SPEC)}, find)
    return checkpoint | {"format_version": FORMAT_VERSION, "config": run.read(CONFIG)}


def _sha256(path: Path) -> str:
    status = path.stat()
    return _sha256_at(path, status.st_ino, status.st_size, status.st_ctime_ns)


@cache  # A job opens its checkpoint more than once.
def _sha256_at(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
