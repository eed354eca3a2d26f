"""Guards the sharded weights against code that takes them for whole ones.

In torch, `weight.norm().item()` is silently the norm of this rank's rows alone. Callbacks and
optimizers get the whole number. A training step may not touch a sharded weight at all, since
watching each of its operations would be slow.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from torchbed.engine.shards import is_sharded, whole
from torchbed.extras.fsdp import refusals

_READERS = {
    *(Tensor.item, Tensor.tolist, Tensor.__format__),
    *(Tensor.__float__, Tensor.__int__, Tensor.__bool__, whole),
}
# Some of these communicate before anything is read, depending on torch's version.
_REDUCTIONS = {
    *("norm", "linalg_norm", "linalg_vector_norm", "sum", "mean", "std", "var", "median"),
    *("max", "min", "amax", "amin", "any", "all", "count_nonzero", "quantile", "histc"),
}
# What says nothing of a tensor's values.
_METADATA = {
    *("requires_grad", "is_leaf", "grad_fn", "dtype", "itemsize", "element_size", "layout"),
    *("device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_floating_point", "is_complex"),
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "stride", "is_contiguous"),
}


class ReadingWhole(TorchFunctionMode):
    """`before` is called ahead of each read and each reduction, since they take all ranks."""

    def __init__(self, before: Callable[[], None]) -> None:
        super().__init__()
        self.before = before

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if args and is_sharded(args[0]):
            if function in _READERS:
                self.before()
                args = args[0].full_tensor(), *args[1:]
            elif getattr(function, "__name__", None) in _REDUCTIONS:
                self.before()
        result = function(*args, **(kwargs or {}))
        return list(map(self._complete, result)) if type(result) is list else self._complete(result)

    def _complete(self, result: Any) -> Any:
        """torch puts off combining the ranks' parts of a sum, and then may square them in place."""
        if not (is_sharded(result) and any(each.is_partial() for each in result.placements)):
            return result
        self.before()
        placements = [Replicate() if each.is_partial() else each for each in result.placements]
        return result.redistribute(placements=placements)


class _Locked(DTensor):
    """A sharded parameter's class while a training step runs. Blocks compute with copies."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if (function.__self__.__name__ if name == "__get__" else name) not in _METADATA:
            refusals.refuse_outside_use()
        return super(DTensor, cls).__torch_function__(function, types, args, kwargs)


@contextmanager
def locking(parameters: list[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.__class__ = _Locked
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.__class__ = DTensor
