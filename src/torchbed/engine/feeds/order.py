"""The order in which an epoch takes a data set's samples."""

from typing import Any

import torch
from torch import Tensor

from torchbed.utils.errors import UsageError, say_once


def draw_order(size: int, shuffle: bool, weights: Any, generator: torch.Generator) -> Tensor:
    if weights is None:
        return torch.randperm(size, generator=generator) if shuffle else torch.arange(size)
    say_once(f"Each epoch draws {size:,} samples by data.sample_weights, with replacement.")
    # torch.multinomial takes at most 2**24 weights.
    bounds = checked_weights(weights, size).cumsum(0)
    draws = 1 - torch.rand(size, generator=generator, dtype=torch.float64)  # never 0
    return torch.searchsorted(bounds, draws * bounds[-1])


def checked_weights(weights: Any, size: int) -> Tensor:
    try:
        checked = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError):
        raise UsageError("data.sample_weights must be a list or a tensor of numbers.") from None
    if checked.shape != (size,):
        raise UsageError(
            f"data.sample_weights is shaped {tuple(checked.shape)}, but data.train has {size} "
            "samples. Give one weight for each sample, such as class_weights[labels]."
        )
    if not (checked.isfinite().all() and checked.min() >= 0 < checked.max()):
        raise UsageError("data.sample_weights must be finite, not negative, and not all 0.")
    return checked
