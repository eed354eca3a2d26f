from typing import Any

from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from torchbed.engine import Callback, Context
from torchbed.utils.hints import Fraction


class EMA(Callback):
    """An exponential moving average of the weights and BatchNorm statistics, for evaluation."""

    def __init__(self, decay: Fraction = 0.99) -> None:
        self._blend = get_ema_multi_avg_fn(decay)
        self.average: dict[str, Tensor] = {}

    def on_fit_start(self, context: Context) -> None:
        task = context.task
        statistics = [(n, b) for n, b in task.named_buffers() if ".running_" in f".{n}"]
        self._live = dict([*task.named_parameters(remove_duplicate=False), *statistics])
        self.average = {name: saved.to(self._live[name]) for name, saved in self.average.items()}

    def on_step_end(self, context: Context) -> None:
        if self.average:
            self._blend(list(self.average.values()), list(self._live.values()), 0)
        else:
            self.average = {name: tensor.detach().clone() for name, tensor in self._live.items()}

    def evaluation_weights(self) -> dict[str, Tensor]:
        return self.average

    def state_dict(self) -> dict[str, Any]:
        return self.average

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average = state
