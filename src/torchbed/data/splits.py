import torch
from torch import Tensor

from torchbed.engine import UsageError


def hold_out(size: int, fraction: float, seed: int, key: str) -> tuple[Tensor, Tensor]:
    """The indices that stay, and a random `fraction` of them that is held out, each in order."""
    held = max(1, round(size * fraction)) if fraction else 0
    if held >= size:
        raise UsageError(f"{key}={fraction} leaves none of {size} samples to train on. Lower it.")
    order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
    return order[held:].sort().values, order[:held].sort().values
