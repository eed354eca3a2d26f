"""Device, precision and ranks. This is the only file that calls collectives."""

import copy
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchbed.engine import devices
from torchbed.engine.containers import map_leaves
from torchbed.engine.devices import find_devices as find_devices  # released under this name
from torchbed.engine.modules import is_plain
from torchbed.engine.placement import describe_placements, own_placement
from torchbed.engine.precision import in_32_bits, in_64_bits
from torchbed.utils.errors import UsageError, say_once
from torchbed.utils.files import machine_lock
from torchbed.utils.settings import Settings

T = TypeVar("T")

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SENDABLE = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64}
_SENDABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128}
NO_CONTEXT = nullcontext()


def join_ranks(init_method: str = "env://") -> None:
    """Joins the process group that RANK and WORLD_SIZE describe, if there is one."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or dist.is_initialized():
        return
    rank = int(os.environ["RANK"])
    store, _, _ = next(dist.rendezvous(init_method, rank, size))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=size)


def leave_ranks() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.barrier()  # a rank that hangs up early would fail the others' last collective
        dist.destroy_process_group()


def can_broadcast(buffer: Tensor) -> bool:
    """Any other buffer stays each rank's own. It is nearly always a constant."""
    return is_plain(buffer) and buffer.dtype in _SENDABLE


class Ranks:
    """Collectives for plain values. They run over gloo, so that they never wait for a GPU."""

    def __init__(self) -> None:
        join_ranks()
        joined = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if joined else 0
        self.is_main = self.rank == 0
        self._host_group: Any = None
        if joined and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def from_main(self, value: T) -> T:
        """The main rank's value, on every rank."""
        if self.world_size == 1:
            return value
        file = io.BytesIO()
        if self.is_main:
            torch.save(value, file)  # plain pickle can't restore all of torch's dtypes
        saved = [file.getvalue()]
        dist.broadcast_object_list(saved, 0, group=self._host_group)
        # It comes from this job's own main rank, never from a file.
        return value if self.is_main else torch.load(io.BytesIO(saved[0]), weights_only=False)

    def all_reduce_max(self, *numbers: int) -> Sequence[int]:
        """For each number, its maximum over the ranks."""
        if self.world_size == 1:
            return numbers
        # A gather takes half of a reduction's round trips.
        return [int(max(column)) for column in zip(*self.start_gathering(*numbers)(), strict=True)]

    def start_gathering(self, *numbers: float) -> Callable[[], list[list[float]]]:
        """Returns a function that waits for every rank's numbers, in rank order."""
        own = torch.tensor(numbers, dtype=torch.float64)
        rows = [torch.empty_like(own) for _ in range(self.world_size)]
        work: Any = dist.all_gather(rows, own, group=self._host_group, async_op=True)

        def wait() -> list[list[float]]:
            work.wait()
            return [row.tolist() for row in rows]

        return wait

    def barrier(self) -> None:
        self.all_reduce_max(0)

    @contextmanager
    def first_on_machine(self, name: str) -> Iterator[None]:
        """One process per machine runs the block first, also among unrelated runs."""
        if self.local_rank == 0:
            with machine_lock(name):
                yield
            self.barrier()
        else:
            self.barrier()
            yield


class Runtime(Ranks):
    """The ranks, with this process's device and precision."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.devices = self._own_devices()
        self.device = self.devices[0]
        if settings.accelerator != "cpu":
            describe_placements(self.all_gather_object(own_placement(self.devices)))
        self.has_float64 = devices.has_float64(self.device)
        self.dtype = torch.float64 if settings.precision == 64 else None
        self._autocast = _AUTOCAST.get(str(settings.precision))
        self._needs_moving = self.device.type != "cpu" or self.dtype is not None
        self.device_group = self._host_group  # for tensors on the device: NCCL on GPUs
        if torch.are_deterministic_algorithms_enabled() != settings.deterministic:
            torch.use_deterministic_algorithms(settings.deterministic)
        if self.device.type == "cuda":
            self._set_up_cuda()
        elif settings.sync_batchnorm and self.world_size > 1:
            raise UsageError("trainer.sync_batchnorm needs GPUs. On the CPU, set it to false.")
        if self.dtype and not self.has_float64:
            raise UsageError("MPS has no 64-bit floats. Use trainer=cpu or trainer.precision=32.")

    def _own_devices(self) -> list[torch.device]:
        settings = self.settings
        if self.world_size > 1:
            # The launcher chose the count. A scheduler may show each rank its own GPU only.
            asked = settings.devices if isinstance(settings.devices, list) else -1
            found = devices.find_devices(settings.accelerator, asked)
            if 1 < len(found) <= self.local_rank:
                raise UsageError(
                    f"There are more ranks here than GPUs ({len(found)}). Start one for each GPU."
                )
            return [found[self.local_rank % len(found)]]
        found = devices.find_devices(settings.accelerator, settings.devices)
        if len(found) > 1 and (settings.strategy == "ddp" or found[0].type == "cpu"):
            raise UsageError(
                f"trainer.devices={settings.devices} needs {len(found)} processes. Use "
                "train.py with trainer=ddp or trainer=ddp_sim, or start a script with torchrun."
            )
        return found

    def _set_up_cuda(self) -> None:
        fast = not self.settings.deterministic
        if not fast:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(self.device)
        torch.backends.cudnn.benchmark = fast
        torch.backends.cudnn.allow_tf32 = fast
        torch.backends.cuda.matmul.allow_tf32 = fast
        if self.world_size > 1 and dist.is_nccl_available():
            self.device_group = dist.new_group(backend="nccl")

    def alone(self) -> Self:
        """This device, as if no other rank were there."""
        alone = copy.copy(self)
        alone.rank, alone.world_size = 0, 1
        return alone

    def move(self, batch: Any) -> Any:
        return map_leaves(self._move_leaf, batch) if self._needs_moving else batch

    def _move_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf
        if self.dtype:
            leaf = leaf.to(in_64_bits(leaf.dtype))
        elif not self.has_float64 and in_32_bits(leaf.dtype) != leaf.dtype:
            say_once("This device has no 64-bit floats, so the task gets its batches in 32 bits.")
            leaf = leaf.to(in_32_bits(leaf.dtype))
        to_gpu = self.device.type == "cuda" and leaf.is_cpu and is_plain(leaf)
        # Unpinned, the copy waits for the device. A subclass would lose its type in a new tensor.
        if to_gpu and type(leaf) is Tensor and not leaf.is_pinned():
            leaf = torch.empty_like(leaf, pin_memory=True).copy_(leaf)  # also if expanded
        return leaf.to(self.device, non_blocking=to_gpu)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._autocast) if self._autocast else NO_CONTEXT

    def all_reduce_sum(self, value: float | Tensor) -> float | Tensor:
        """The sum over the ranks. It stays on the device, so the host doesn't wait."""
        if self.world_size == 1:
            return value
        dtype = torch.float64 if self.has_float64 else torch.float32
        total = torch.zeros((), dtype=dtype, device=self.device) + value
        dist.all_reduce(total, group=self.device_group)
        return total

    def all_gather_rows(self, own: Tensor, counts: list[int]) -> Tensor:
        """All ranks' rows in rank order. `counts` says how many each has."""
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            as_bytes = [part.flatten().view(torch.uint8) for part in [padded, *parts]]
            dist.all_gather(as_bytes[1:], as_bytes[0], group=self._rows_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def all_reduce_rows(self, rows: Tensor) -> Tensor:
        total = rows.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=self._rows_group)
        return total

    @cached_property
    def _rows_group(self) -> Any:
        """A group of its own, since ranks reach these sums and DDP's in different orders."""
        return dist.new_group(backend=dist.get_backend(self.device_group))

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0, receive: bool = True) -> None:
        """Overwrites the tensors with those of the rank `source`, on each rank that receives."""
        for tensor in filter(can_broadcast, tensors):
            passed = tensor.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(passed, source, group=self.device_group)
            if receive and self.rank != source:
                tensor.data.copy_(passed)  # unseen by autograd: a backward pass may be to come
