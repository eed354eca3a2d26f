"""Loss scaling for 16-mixed, where an overflow in one rank's rows must stop every rank's update."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.optim.optimizers import parameters_of
from torchbed.engine.runtime import Runtime
from torchbed.engine.shards import local


class ShardedScaler(torch.amp.GradScaler):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime.device.type, enabled=runtime.settings.precision == "16-mixed")
        self.runtime = runtime

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """torch's kernel can't mix sharded and whole tensors, so it gets this rank's rows."""
        rows = []
        for parameter in parameters_of([optimizer]):
            if parameter.grad is not None:
                rows.append(local(parameter).detach())
                rows[-1].grad = local(parameter.grad)
        holder: Any = SimpleNamespace(param_groups=[{"params": rows}])
        found = super()._unscale_grads_(holder, inv_scale, found_inf, allow_fp16)
        return {device: self.runtime.all_reduce_rows(x).clamp(max=1) for device, x in found.items()}
