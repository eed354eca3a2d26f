import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

from torch import nn

ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class MLP(nn.Sequential):
    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        hidden_sizes: Sequence[int] = (256, 128),
        dropout: Annotated[float, "tunable"] = 0.0,
        batch_norm: bool = False,
        activation: Literal["relu", "leaky_relu", "gelu", "silu", "tanh"] = "relu",
    ) -> None:
        sizes = [math.prod(input_shape), *hidden_sizes]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            layers.append(nn.Linear(inputs, outputs))
            if batch_norm:
                layers.append(nn.BatchNorm1d(outputs))
            # Also at 0, so that the weights keep their names when the rate changes.
            layers += [ACTIVATIONS[activation](), nn.Dropout(dropout) if dropout else nn.Identity()]
        super().__init__()
        self.flatten = nn.Flatten()
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(sizes[-1], num_classes)
