import math

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchbed.utils.hints import Count, Fraction


class WarmupCosine(LRScheduler):
    """A linear rise, then half a cosine down to `final_factor` times the peak rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Count | Fraction = 0.05,
        final_factor: Fraction = 0.0,
    ) -> None:
        self.total_steps, self.final_factor = total_steps, final_factor
        self.warmup_steps = warmup if isinstance(warmup, int) else round(warmup * total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step, warmup = self.last_epoch, self.warmup_steps
        if step < warmup:
            factor = (step + 1) / warmup
        else:
            angle = math.pi * (step - warmup) / max(self.total_steps - warmup, 1)
            cosine = (1 + math.cos(angle)) / 2
            factor = self.final_factor + (1 - self.final_factor) * cosine
        return [rate * factor for rate in self.base_lrs]
