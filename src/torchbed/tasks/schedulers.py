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
        self.warmup_steps = _as_steps(warmup, total_steps)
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


class WarmupStableDecay(LRScheduler):
    """A linear rise, the peak rate, and at the end a linear fall to `final_factor` times that."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup: Count | Fraction = 0.05,
        decay: Count | Fraction = 0.2,
        final_factor: Fraction = 0.0,
    ) -> None:
        self.total_steps, self.final_factor = total_steps, final_factor
        self.warmup_steps = _as_steps(warmup, total_steps)
        self.decay_steps = _as_steps(decay, total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step, left = self.last_epoch, self.total_steps - self.last_epoch
        rising = (step + 1) / self.warmup_steps if self.warmup_steps else 1.0
        share_left = left / self.decay_steps if self.decay_steps else 1.0
        falling = self.final_factor + (1 - self.final_factor) * share_left
        return [rate * min(rising, 1.0, falling) for rate in self.base_lrs]


def _as_steps(length: float, total_steps: int) -> int:
    """A whole number counts updates, and a fraction is a share of the run."""
    return length if isinstance(length, int) else round(length * total_steps)
