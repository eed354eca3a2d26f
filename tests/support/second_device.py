"""A simulated second device, so that device faults show on a machine without a GPU.

Its tensors are plain tensors on `sim:0`, whose memory really is the host's. Every operation on them
comes to `compute`, which refuses a mix of devices as CUDA does, and then runs the CPU's kernel.

`install` can't be undone, so call it once, in a child process. A command does so with
`+hydra.callbacks.device._target_=second_device.Install`. `accelerator=gpu` then means this device.

It has no autocast, sparse tensors, compiler, streams (which `trainer.profile` needs) or pinned
memory (which `find_unused_parameters` needs). Its tensors can be saved, but not plainly pickled.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from numbers import Number

import torch
from hydra.experimental.callback import Callback
from torch import Tensor
from torch.utils import backend_registration

from torchbed.engine import devices

NAME = "sim"
# Printed at a process's first matrix product or convolution on the device, as proof that it ran.
PROOF = "Computing on the simulated device."

aten, c10d = torch.ops.aten, torch.ops.c10d
CPU = torch.device("cpu")
PRODUCTS = {aten.mm, aten.addmm, aten.convolution}
INDEXING = {aten.index, aten.index_put_, aten._index_put_impl_}


def why_unavailable():
    """The reason, if this torch lacks a part of its experimental interface for backends."""
    needed = [
        (backend_registration, "_setup_privateuseone_for_python_backend"),
        (getattr(torch._C, "_acc", None), "create_empty_tensor"),
        (torch._C, "_construct_storage_from_data_pointer"),
    ]
    missing = [name for owner, name in needed if not hasattr(owner, name)]
    if missing:
        return f"torch {torch.__version__} can't simulate a device: it has no {missing[0]}"
    return None


class Backend:
    """The counterpart of `torch.cuda`. Like a GPU, the device has a generator of its own."""

    def __init__(self):
        self.generator = torch.Generator()
        self.has_float64 = True
        self._initialized = True  # torch.utils.checkpoint asks for it
        self.has_computed = False
        self.libraries = []  # their kernels last only as long as they do

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def device(self, device):
        return nullcontext()

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    @contextmanager
    def drawing(self):
        """Lends the generator to the CPU's kernels, so that a seed gives the CPU's numbers."""
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


backend = Backend()


class Install(Callback):
    """Hydra builds its own callbacks first, for both commands, and no run's config holds them."""

    def __init__(self, float64: bool = True):
        install(float64)


def install(float64=True):
    """Returns the device. With `float64=False` it refuses such tensors, as MPS does."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend)
    register_kernels()
    register_allocator()
    show_to_engine()
    backend.has_float64 = float64
    if not float64:  # tasks and libraries ask this before they use 64 bits
        Tensor.is_mps = property(lambda tensor: tensor.device.type == NAME)
    return torch.device(NAME, 0)


def show_to_engine():
    find_real, real_has_float64 = devices.find_devices, devices.has_float64

    def find_devices(accelerator, asked):
        return find_real("cpu", asked) if accelerator == "cpu" else [torch.device(NAME, 0)]

    def has_float64(device):
        return backend.has_float64 if device.type == NAME else real_has_float64(device)

    devices.find_devices, devices.has_float64 = find_devices, has_float64


def register_kernels():
    everything, kernels = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    collectives = torch.library.Library("c10d", "IMPL")
    backend.libraries += [everything, kernels, collectives]
    everything.fallback(compute, "PrivateUse1")
    # The fallback doesn't get these, since torch has a default that expects more of a backend.
    for op in (aten.copy_, aten.convolution, aten.convolution_backward, aten.silu_backward):
        kernels.impl(op.default, partial(compute, op.default), "PrivateUse1")
    for op in (c10d.allreduce_, c10d.allgather_, c10d._allgather_base_, c10d.broadcast_):
        collectives.impl(op.default, partial(compute, op.default), "PrivateUse1")
    for op in (aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data):
        kernels.impl(op, partial(compute_recurrent, op), "AutogradPrivateUse1")


def register_allocator():
    """Copying and unpickling allocate a bare storage, which would crash torch on this device."""
    allocate = torch.UntypedStorage.__new__

    def allocate_anywhere(cls, *args, **kwargs):
        if torch.device(kwargs.get("device") or CPU).type == NAME:
            return storage_over(allocate(cls, *args))
        return allocate(cls, *args, **kwargs)

    torch.UntypedStorage.__new__ = allocate_anywhere


def compute(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return rearrange(op, *args, **kwargs)
    check_devices(op, args, kwargs)
    if op.overloadpacket in PRODUCTS and not backend.has_computed:
        backend.has_computed = True
        print(PROOF, file=sys.stderr, flush=True)
    inputs = {}  # by the id of the tensor that stands in on the host

    def unwrap(tensor):
        stand_in = tensor if tensor.is_cpu else seen_from_host(tensor)
        inputs[id(stand_in)] = tensor
        return stand_in

    def wrap(result):
        tensor = inputs.get(id(result))
        if tensor is None:
            return point_at(result, torch._C._acc.create_empty_tensor((0,), result.dtype))
        return tensor if tensor.shape == result.shape else point_at(result, tensor)  # resized

    args = map_tensors(unwrap, args)
    kwargs = {k: CPU if k == "device" else map_tensors(unwrap, x) for k, x in kwargs.items()}
    # In `x % 2` the 2 was a tensor but arrives as a number, which needs another overload.
    kernel = op.overloadpacket if has_number_for_tensor(op, args) else op
    with backend.drawing() if torch.Tag.nondeterministic_seeded in op.tags else nullcontext():
        return map_tensors(wrap, kernel(*args, **kwargs))


def compute_recurrent(op, *args):
    """Off the CPU these need fused kernels, so go to the host and back, in autograd's sight."""
    check_devices(op, args, {})
    with backend.drawing():
        results = op(*map_tensors(Tensor.cpu, args))
    return map_tensors(lambda result: result.to(NAME), results)


def check_devices(op, args, kwargs):
    if op is aten.copy_.default:
        return
    for name, value in (dict(zip(arguments_of(op), args, strict=False)) | kwargs).items():
        items = value if isinstance(value, list) else [value]
        is_on_host = any(isinstance(item, Tensor) and item.is_cpu for item in items)
        if is_on_host and not may_be_on_host(op, name, value):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but `{name}` of {op} is on the "
                f"CPU, and others are on {NAME}:0."
            )


def may_be_on_host(op, name, value):
    """As on CUDA: a packed sequence's sizes, indices, and a single number that is only read."""
    if name == "batch_sizes" or (name == "indices" and op.overloadpacket in INDEXING):
        return True
    return isinstance(value, Tensor) and value.ndim == 0 and not arguments_of(op)[name].is_write


def has_number_for_tensor(op, args):
    pairs = zip(arguments_of(op).values(), args, strict=False)
    return any(isinstance(x, Number) and each.type == torch.TensorType.get() for each, x in pairs)


@cache
def arguments_of(op):
    return {argument.name: argument for argument in op._schema.arguments}


def seen_from_host(tensor):
    """A CPU tensor on the same memory."""
    memory = tensor.untyped_storage().on_host
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def point_at(source, tensor):
    """Gives a tensor on the device the memory and the shape of a CPU tensor."""
    if not backend.has_float64 and source.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"{NAME}:0 has no {source.dtype}.")
    storage = storage_over(source.untyped_storage())
    layout = source.storage_offset(), source.shape, source.stride()
    return rearrange(aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def storage_over(memory):
    address, device = memory.data_ptr(), torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(address, device, memory.nbytes())
    storage.on_host = memory  # which also keeps it alive
    return storage


def rearrange(op, *args, **kwargs):
    """The CPU's kernel serves for an operation that touches no values."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value


class PlainAttention(Callback):
    """Gives the CPU the attention that the device gets, for which torch has no fused kernel."""

    def on_job_start(self, config, **kwargs):
        torch.backends.cuda.enable_flash_sdp(False)  # despite its name, also the CPU's
