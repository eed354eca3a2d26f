"""What can be logged: scalars, texts and images. A figure becomes an image."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbed.engine.shards import whole
from torchbed.utils.errors import UsageError
from torchbed.utils.figures import pixels_of


def as_loggable(name: str, value: Any) -> Any:
    """A scalar stays on its device. An image becomes channels x height x width in [0, 1]."""
    if isinstance(value, float | int | str):
        return value
    if hasattr(value, "savefig"):
        value = np.moveaxis(pixels_of(value), -1, 0)
    if isinstance(value, np.ndarray):
        value = torch.tensor(np.ascontiguousarray(value)).view(value.shape)
    if isinstance(value, Tensor):
        value = whole(value)
        if value.numel() == 1:
            return value.detach().reshape(()) if value.ndim else value.detach()
        if value.ndim == 2 or (value.ndim == 3 and len(value) in (1, 3, 4)):
            image = value.detach().cpu()
            image = image / 255 if image.dtype == torch.uint8 else image.float().clamp(0, 1)
            return image if image.ndim == 3 else image[None]
    elif hasattr(value, "__float__"):
        return value
    kind = f"shaped {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(
        f"{name} ({kind}) can't be logged. Give one number, a text, a matplotlib figure, or an "
        "image as channels x height x width."
    )


def as_pixels(image: Tensor) -> np.ndarray:
    """A logged image as libraries take it: 8 bits, with the channels last, or none if grey."""
    return image.mul(255).round().byte().movedim(0, -1).squeeze(-1).numpy()


def loggables_of(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: as_loggable(prefix + name, value) for name, value in values.items()}


def scalars_of(values: Mapping[str, Any]) -> dict[str, float]:
    """Leaves out the texts and the images."""
    return {
        name: float(value)
        for name, value in values.items()
        if not isinstance(value, str) and getattr(value, "ndim", 0) < 2
    }
