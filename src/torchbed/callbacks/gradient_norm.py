from typing import Literal

from torchbed.engine import Callback, Context
from torchbed.utils.hints import Amount


class GradientNorm(Callback):
    """Logs the norm of the gradients, before clipping, at every logging step."""

    def __init__(self, order: Amount | Literal["inf"] = 2, per_parameter: bool = False) -> None:
        self.order, self.per_parameter = float(order), per_parameter

    def on_gradients(self, context: Context) -> None:
        if not context.logging:
            return
        named = context.task.named_parameters()
        gradients = {name: p.grad for name, p in named if p.grad is not None}
        prefix = f"grad_norm/{context.objective}" if context.objective else "grad_norm"
        context.log(prefix, context.total_norm(gradients.values(), self.order))
        if self.per_parameter:
            for name, gradient in gradients.items():
                context.log(f"grad_norm/{name}", context.total_norm([gradient], self.order))
