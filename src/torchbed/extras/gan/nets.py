import math
from collections.abc import Sequence

from torch import nn


class Generator(nn.Sequential):
    """From noise to images in [-1, 1]."""

    def __init__(self, input_shape: Sequence[int], noise_size: int, hidden_size: int = 256) -> None:
        super().__init__(
            *_two_layers(noise_size, hidden_size),
            nn.Linear(hidden_size, math.prod(input_shape)),
            nn.Tanh(),
            nn.Unflatten(1, tuple(input_shape)),
        )


class Discriminator(nn.Sequential):
    """From images to the logit of being real."""

    def __init__(self, input_shape: Sequence[int], hidden_size: int = 256) -> None:
        super().__init__(
            nn.Flatten(),
            *_two_layers(math.prod(input_shape), hidden_size),
            nn.Linear(hidden_size, 1),
        )


def _two_layers(inputs: int, size: int) -> list[nn.Module]:
    return [nn.Linear(inputs, size), nn.LeakyReLU(0.2), nn.Linear(size, size), nn.LeakyReLU(0.2)]
