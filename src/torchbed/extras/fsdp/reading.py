"""Makes it safe to read a number off sharded weights, as a callback or an optimizer may.

In torch, `weight.norm().item()` is silently the norm of this rank's rows alone.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchbed.engine.shards import is_sharded, whole

_READERS = {
    *(Tensor.item, Tensor.tolist, Tensor.__format__),
    *(Tensor.__float__, Tensor.__int__, Tensor.__bool__, whole),
}
# Some of these communicate before anything is read, depending on torch's version.
_REDUCTIONS = {
    *("norm", "linalg_norm", "linalg_vector_norm", "sum", "mean", "std", "var", "median"),
    *("max", "min", "amax", "amin", "any", "all", "count_nonzero", "quantile", "histc"),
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
        return function(*args, **(kwargs or {}))
