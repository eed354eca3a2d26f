"""This process's device and precision, and the collectives for tensors on that device."""

import copy
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.backends import cuda, cudnn

from torchbed.engine import devices
from torchbed.engine.containers import map_attributes, map_leaves
from torchbed.engine.distributed import Ranks, StatusExchange
from torchbed.engine.modules import is_plain
from torchbed.engine.rendezvous import connecting
from torchbed.utils.errors import UsageError, say_once
from torchbed.utils.settings import Settings, is_one_process

log = logging.getLogger(__name__)

_IN_32_BITS = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_SENDABLE = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64}
_SENDABLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128}
_BUCKET_BYTES = 2**25
NO_CONTEXT = nullcontext()


def all_gather_single(output: Tensor, own: Tensor, **options: Any) -> Any:
    """torch's, which older versions have under another name."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, own, **options)


def can_broadcast(buffer: Tensor) -> bool:
    """Any other buffer stays each rank's own. It is nearly always a constant."""
    return is_plain(buffer) and buffer.dtype in _SENDABLE


class Runtime(Ranks):
    """The ranks, with this process's device and precision."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.set_timeout(settings.timeout_seconds)
        self.status = StatusExchange(self)
        self.devices = self._own_devices()
        self.device = self.devices[0]
        if settings.accelerator != "cpu":
            devices.describe_placements(self.all_gather_object(devices.own_placement(self.devices)))
        self.has_float64 = devices.has_float64(self.device)
        self.dtype = torch.float64 if settings.precision == 64 else None
        self.autocast_dtype = _AUTOCAST.get(str(settings.precision))
        self._needs_moving = self.device.type != "cpu" or self.dtype is not None
        self.device_group = self._host_group  # for tensors on the device: NCCL on GPUs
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
        if len(found) > 1 and (not is_one_process(settings.strategy) or found[0].type == "cpu"):
            name = "ddp" if is_one_process(settings.strategy) else settings.strategy
            raise UsageError(
                f"trainer.devices={settings.devices} needs {len(found)} processes. Use "
                f"train.py with trainer={name} or trainer={name}_sim, or start a script with "
                "torchrun."
            )
        return found

    def _set_up_cuda(self) -> None:
        if self.settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(self.device)
        if self.world_size > 1 and dist.is_nccl_available():
            self.device_group = self.new_group("nccl")
            with connecting("nccl"):
                dist.all_reduce(torch.zeros(1, device=self.device), group=self.device_group)

    @contextmanager
    def setting_switches(self) -> Iterator[None]:
        """Sets those of torch's global switches that a key asks for, and then puts them back."""
        settings = self.settings
        tf32, benchmark = settings.tf32, settings.cudnn_benchmark
        with ExitStack() as undo:
            if settings.deterministic:
                was_on = torch.are_deterministic_algorithms_enabled()
                warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
                undo.callback(torch.use_deterministic_algorithms, was_on, warn_only=warn_only)
                torch.use_deterministic_algorithms(True)
                tf32, benchmark = bool(tf32), False
            if benchmark is not None:
                undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                cudnn.benchmark = benchmark
            if tf32 is not None:
                backends: list[Any] = [cuda.matmul, cudnn]
                for backend, is_on in zip(backends, _uses_tf32(), strict=True):
                    undo.callback(setattr, backend, "allow_tf32", is_on)
                    backend.allow_tf32 = tf32
            if self.device.type == "cuda":
                states = ["on" if is_on else "off" for is_on in _uses_tf32()]
                log.info(
                    "TF32 is %s for matrix products, and %s for cuDNN (trainer.tf32).", *states
                )
            yield

    def new_group(self, backend: str, ranks: Sequence[int] | None = None) -> Any:
        # NCCL's timeout aborts the process, so gloo's, which names the hung rank, comes first.
        seconds = self.settings.timeout_seconds + (60 if backend == "nccl" else 0)
        return dist.new_group(ranks and list(ranks), timedelta(seconds=seconds), backend)

    def alone(self) -> Self:
        """This device, as if no other rank were there."""
        alone = copy.copy(self)
        alone.rank, alone.world_size = 0, 1
        return alone

    def move(self, batch: Any) -> Any:
        return map_leaves(self._move_leaf, batch) if self._needs_moving else batch

    def _move_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            if self.dtype or not self.has_float64:  # Its own `to` would convert integers too.
                leaf = map_attributes(
                    lambda x: _in_precision(x, self.dtype, self.has_float64), leaf
                )
            return leaf.to(self.device) if hasattr(leaf, "to") else leaf
        leaf = _in_precision(leaf, self.dtype, self.has_float64)
        is_dense = leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)
        to_gpu = self.device.type == "cuda" and leaf.is_cpu and is_dense
        # Unpinned, the copy waits for the device. A subclass would lose its type in a new tensor.
        if to_gpu and type(leaf) is Tensor and not leaf.is_pinned():
            leaf = torch.empty_like(leaf, pin_memory=True).copy_(leaf)  # also if expanded
        return leaf.to(self.device, non_blocking=to_gpu)

    def autocast(self) -> AbstractContextManager[Any]:
        if not self.autocast_dtype:
            return NO_CONTEXT
        return torch.autocast(self.device.type, self.autocast_dtype)

    def all_gather_numbers(self, *numbers: float | Tensor) -> Tensor:
        """A row of numbers for each rank. They stay on the device, so the host doesn't wait."""
        dtype = torch.float64 if self.has_float64 else torch.float32
        own = torch.zeros(len(numbers), dtype=dtype, device=self.device)
        for place, number in zip(own, numbers, strict=True):
            place.add_(number.squeeze() if isinstance(number, Tensor) else float(number))
        rows = own.new_empty(self.world_size * len(own))
        all_gather_single(rows, own, group=self.device_group)
        return rows.view(self.world_size, -1)

    def all_gather_rows(self, own: Tensor, counts: list[int]) -> Tensor:
        """All ranks' rows in rank order. `counts` says how many each has."""
        padded = own.new_zeros(max(counts), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            as_bytes = [part.flatten().view(torch.uint8) for part in [padded, *parts]]
            dist.all_gather(as_bytes[1:], as_bytes[0], group=self.device_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=self.device_group)
        return total

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0, receive: bool = True) -> None:
        """Overwrites the tensors with those of the rank `source`, on each rank that receives."""
        for batch in _in_buckets(filter(can_broadcast, tensors)):
            passed = torch.cat([each.detach().flatten() for each in batch])
            dist.broadcast(passed, source, group=self.device_group)
            if receive and self.rank != source:
                parts = passed.split([each.numel() for each in batch])
                for tensor, part in zip(batch, parts, strict=True):
                    # Unseen by autograd: a backward pass may be to come.
                    tensor.data.copy_(part.view(tensor.shape))


def set_precision(task: nn.Module, dtype: torch.dtype | None, has_float64: bool = True) -> None:
    """`dtype` is float64 for `precision=64`. Without one, weights stay as they are if they can."""
    if dtype:
        task.double()  # It leaves complex numbers in 32 bits.
    if dtype or not has_float64:
        for tensor in (*task.parameters(), *task.buffers()):
            if not nn.parameter.is_lazy(tensor):
                converted = _in_precision(tensor, dtype, has_float64)
                if converted is not tensor:
                    tensor.data = converted.data


def _in_precision(tensor: Tensor, dtype: torch.dtype | None, has_float64: bool) -> Tensor:
    if dtype and (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.to(torch.complex128 if tensor.is_complex() else dtype)
    if not has_float64 and tensor.dtype in _IN_32_BITS:
        say_once(
            "This device has no 64-bit floats, so the task's weights and batches are in 32 bits."
        )
        return tensor.to(_IN_32_BITS[tensor.dtype])
    return tensor


def _uses_tf32() -> list[bool]:
    """Reading `allow_tf32` raises once a script has used these newer switches."""
    switches: list[Any] = [cuda.matmul, cudnn.conv]  # type: ignore[attr-defined]
    return [each.fp32_precision == "tf32" for each in switches]


def _in_buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Tensors of one dtype are sent together, which saves round trips."""
    buckets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    sizes: Counter[torch.dtype] = Counter()
    for tensor in filter(torch.numel, tensors):
        buckets[tensor.dtype].append(tensor)
        sizes[tensor.dtype] += tensor.nbytes
        if sizes[tensor.dtype] >= _BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield buckets.pop(tensor.dtype)
    yield from buckets.values()
