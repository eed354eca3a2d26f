from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchbed.callbacks.spectral_norm import with_spectral_vectors
from torchbed.engine import Callback, Context
from torchbed.engine.modules import with_aliases
from torchbed.engine.shards import local
from torchbed.utils.hints import Fraction


class EMA(Callback):
    """An exponential moving average of the weights and BatchNorm statistics, for evaluation.

    With `warmup`, the decay after n earlier updates is at most (1 + n) / (10 + n), so that the
    average soon forgets the initial weights.
    """

    def __init__(self, decay: Fraction = 0.99, warmup: bool = False) -> None:
        self.decay, self.warmup = decay, warmup
        self._blend = get_ema_multi_avg_fn(decay)
        self.average: dict[str, Tensor] = {}  # by the keys of the task's state dict
        self._task = nn.Module()
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._with_infinities: list[str] = []  # as a CRF's forbidden transitions have

    def on_fit_start(self, context: Context) -> None:
        self._task = context.task
        self._places = _averaged(context.task)
        self._with_infinities = [n for n, x in self._live().items() if local(x).isinf().any()]
        if saved := self.average:
            self.average = {n: saved.get(n, x).to(x, copy=True) for n, x in self._live().items()}

    def on_step_end(self, context: Context) -> None:
        if context.skipped:
            return
        live = self._live()
        if self.average:
            if self.warmup:
                earlier = context.progress.step - 1
                self._blend = get_ema_multi_avg_fn(min(self.decay, (1 + earlier) / (10 + earlier)))
            self._blend([*map(local, self.average.values())], [*map(local, live.values())], 0)
            for name in self._with_infinities:  # blending makes NaN of them
                now, average = local(live[name]).detach(), local(self.average[name])
                average.copy_(torch.where(now.isinf(), now, average))
        else:
            self.average = {name: tensor.detach().clone() for name, tensor in live.items()}

    def evaluation_weights(self) -> dict[str, Tensor]:
        dtypes = {name: getattr(*place).dtype for name, place in self._places.items()}
        weights = {name: x.to(dtypes.get(name, x.dtype)) for name, x in self.average.items()}
        return weights and with_spectral_vectors(self._task, with_aliases(self._task, weights))

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state

    def _live(self) -> dict[str, Tensor]:
        """In 32 bits at least, since 16 would round each update of the average away."""
        live = {name: getattr(*place) for name, place in self._places.items()}
        return {n: x.detach().float() if x.element_size() < 4 else x for n, x in live.items()}


def _averaged(task: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Each tensor once, as its module and attribute: a module may replace a buffer at any step."""
    places = {}
    for module in task.modules():
        buffers = module.named_buffers(recurse=False)
        statistics = [(name, buffer) for name, buffer in buffers if name.startswith("running_")]
        for name, tensor in [*module.named_parameters(recurse=False), *statistics]:
            is_real = tensor.is_floating_point() and tensor.element_size() > 1  # float8 is storage
            if (is_real or tensor.is_complex()) and tensor.layout == torch.strided:
                places[id(tensor)] = module, name
    entries = task.state_dict(keep_vars=True).items()
    return {key: places.pop(id(tensor)) for key, tensor in entries if id(tensor) in places}
