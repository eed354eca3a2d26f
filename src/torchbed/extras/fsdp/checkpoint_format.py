"""Format 2: each rank writes its rows of the tensors, and a JSON index holds the rest.

The index is the `.ckpt` file. It is written last, so a checkpoint is whole or absent, and it takes
names as a file of format 1 does. torch's distributed checkpoints move the tensors, as safetensors:
their own format unpickles.
"""

import json
import os
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchbed.engine.containers import leaves, map_leaves
from torchbed.engine.shards import is_sharded
from torchbed.extras import tagged_json
from torchbed.extras.fsdp import shard_folders
from torchbed.extras.fsdp.shard_folders import bring_along, remove_retired, retire
from torchbed.extras.fsdp.tensors import placements
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import replacing

# All but `write` are what the core asks of a format.
__all__ = [
    "FORMAT_VERSION",
    "bring_along",
    "fetch",
    "open_index",
    "remove_retired",
    "retire",
    "write",
]

FORMAT_VERSION = 2
# safetensors builds each file in memory, so a rank writes its share in parts.
PARTS = 32
SMALLEST_PART = 2**23  # bytes


class Stored:
    """A tensor that is still on disk. `fetch` reads it."""

    def __init__(self, index: Path, folder: Path, files: dict[str, Any], entry: Any) -> None:
        self.index, self.folder, self.files, self.entry = index, folder, files, entry


def write(checkpoint: dict[str, Any], path: Path, name: str, group: Any) -> None:
    """Every rank calls this, with one new `name` for the shards and a group that is idle."""
    folder, rank, size = shard_folders.folder_of(path, name), group.rank(), group.size()
    tree, tensors, parts = _take_apart(checkpoint)
    try:
        # All but the rows are the main rank's, as in format 1.
        own = {key: x for key, x in tensors.items() if rank == 0 or is_sharded(x)}
        shared = [parts]
        dist.broadcast_object_list(shared, 0, group=group)
        _save(own, folder, shared[0], group)
        written = {x.name: _summary(x) for x in folder.glob(f"shard-{rank + 1:05d}-*")}
        of_ranks: list[Any] = [None] * size
        dist.all_gather_object(of_ranks, written, group=group)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # the disk may be full
        raise
    if rank == 0:
        files = {file: summary for each in of_ranks for file, summary in each.items()}
        content = {"shards": name, "files": files, "checkpoint": tree}
        index = {"format_version": FORMAT_VERSION, **content, "crc32": _crc32_of(content)}
        with replacing(path) as temporary, temporary.open("w", encoding="ascii") as file:
            json.dump(index, file)
            file.flush()
            os.fsync(file.fileno())


def open_index(path: Path, index: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint, with each tensor `Stored`. Raises a `ValueError` if the index is damaged."""
    content = {key: index.get(key) for key in ("shards", "files", "checkpoint")}
    if _crc32_of(content) != index.get("crc32"):
        raise ValueError
    folder, files = shard_folders.find(path.resolve(), index["shards"]), index["files"]
    if not folder.is_dir():
        raise _no_shards(path, folder)
    present = {each.name: each.stat().st_size for each in folder.glob("*.safetensors")}
    for name in sorted(present | files):
        if name not in present:
            raise UsageError(f"{path} lacks its shard {folder / name}. Copy that folder again.")
        if name not in files or present[name] != files[name]["bytes"]:
            raise _damaged(path, folder / name)
    return tagged_json.decode(index["checkpoint"], lambda x: Stored(path, folder, files, x))


def fetch(tree: Any, mesh: Any = None) -> Any:
    """Reads the `Stored` tensors. With a mesh, every rank calls this and gets its own rows."""
    wanted = {each.entry["key"]: each for each in leaves(tree) if isinstance(each, Stored)}
    if not wanted:
        return tree
    tensors = {key: _room_for(each.entry, mesh) for key, each in wanted.items()}
    stored = next(iter(wanted.values()))
    try:
        _check_sums(stored, {each.entry["part"] for each in wanted.values()}, mesh is not None)
        _load({key: _storable(x) for key, x in tensors.items() if x.numel()}, stored.folder)
    except FileNotFoundError:
        raise _no_shards(stored.index, stored.folder) from None
    for key, each in wanted.items():
        if each.entry["is_sparse"]:
            tensors[key] = tensors[key].to_sparse()
    return map_leaves(lambda x: tensors[x.entry["key"]] if isinstance(x, Stored) else x, tree)


def _take_apart(checkpoint: dict[str, Any]) -> tuple[Any, dict[str, Tensor], dict[str, int]]:
    """The index's tree, the tensors by key, and the part that each goes into."""
    entries: dict[int, dict[str, Any]] = {}  # a tensor in two places is written once
    tensors: dict[str, Tensor] = {}
    found = {id(x): x for x in leaves(checkpoint) if isinstance(x, Tensor)}
    limit = max(sum(map(_bytes_per_rank, found.values())) // PARTS, SMALLEST_PART)
    total = 0

    def describe(key: str, tensor: Any) -> dict[str, Any]:
        nonlocal total
        if id(tensor) not in entries:
            while key in tensors:  # {"a.b": x} and {"a": {"b": y}}
                key += "_"
            tensors[key] = tensor
            entries[id(tensor)] = {
                "key": key,
                "dtype": tensor.dtype,
                "shape": list(tensor.shape),
                "sharding": _sharding(key, tensor),
                "is_sparse": tensor.is_sparse,
                "part": total // limit + 1,
            }
            total += _bytes_per_rank(tensor)
        return entries[id(tensor)]

    tree = tagged_json.encode(checkpoint, "", describe)
    parts = {entry["key"]: entry["part"] for entry in entries.values()}
    return tree, {key: _storable(x) for key, x in tensors.items() if x.numel()}, parts


def _sharding(key: str, tensor: Any) -> str | None:
    if not is_sharded(tensor):
        if tensor.is_quantized or tensor.layout not in (torch.strided, torch.sparse_coo):
            raise UsageError(f"A sharded checkpoint can't hold {key}. Make it a dense tensor.")
        return None
    for sharding in ("rows", "copies"):
        if tensor.placements == placements(tensor.device_mesh, by_rows=sharding == "rows"):
            return sharding
    raise UsageError(
        f"{key} holds each rank's part of a result. Keep torchbed.engine.shards.whole of it."
    )


def _bytes_per_rank(tensor: Any) -> int:
    ranks = tensor.device_mesh.shape[-1] if is_sharded(tensor) else 1
    return tensor.numel() * tensor.element_size() // ranks


def _storable(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _room_for(entry: dict[str, Any], mesh: Any) -> Tensor:
    shape, dtype, sharding = entry["shape"], entry["dtype"], entry["sharding"]
    if mesh is None or sharding is None:
        return torch.empty(shape, dtype=dtype)
    from torch.distributed.tensor import empty

    spread = placements(mesh, by_rows=sharding == "rows")
    return empty(shape, dtype=dtype, device_mesh=mesh, placements=spread)


def _save(tensors: dict[str, Tensor], folder: Path, parts: dict[str, int], group: Any) -> None:
    import torch.distributed.checkpoint as dcp  # a slow import

    class Planner(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item: Any) -> Any:
            """safetensors refuses tied weights, and any that aren't contiguous."""
            rows: Any = super().resolve_data(write_item)
            return rows.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    # With a second thread, the writer would lose that thread's errors.
    writer = dcp.HuggingFaceStorageWriter(str(folder), parts, thread_count=1, save_distributed=True)
    writer.per_thread_copy_ahead = 0  # or a background save opens the first GPU from every rank
    # torch 2.9 warns of its own writer. Not `catch_warnings`, which isn't safe in a thread.
    warnings.filterwarnings("ignore", "TypedStorage", module="torch.distributed.checkpoint")
    try:
        dcp.save(tensors, storage_writer=writer, planner=Planner(), process_group=group)
    except dcp.CheckpointException as failed:
        error = next(iter(failed.failures.values()))[0]
        if not isinstance(error, OSError):
            raise error from failed
        raise SystemFault(
            f"Could not write {folder}: {error.strerror or error}. "
            "Earlier files are intact: free some space or fix the permissions, then continue."
        ) from error


def _load(tensors: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            reader = dcp.HuggingFaceStorageReader(str(folder))
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as failed:
        raise next(iter(failed.failures.values()))[0] from failed


def _check_sums(stored: Stored, parts: set[int], is_shared: bool) -> None:
    """Of the files that hold these parts. Ranks that read together divide the work."""
    names = [name for name in stored.files if int(name.split("-")[3]) in parts]
    for name in names[dist.get_rank() :: dist.get_world_size()] if is_shared else names:
        if _summary(stored.folder / name) != stored.files[name]:
            raise _damaged(stored.index, stored.folder / name)


def _summary(path: Path) -> dict[str, int]:
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(2**19):
            crc32 = zlib.crc32(chunk, crc32)
        return {"bytes": file.tell(), "crc32": crc32}


def _crc32_of(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _damaged(index: Path, file: Path) -> UsageError:
    return UsageError(f"{index} is truncated or damaged: {file} is not as it was written.")


def _no_shards(index: Path, folder: Path) -> UsageError:
    return UsageError(
        f"{index} is sharded, and its tensors in {folder} are missing. Copy that folder with it. "
        "If its run is still training, try again."
    )
