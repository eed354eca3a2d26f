"""A network: a plain `nn.Module`."""

import math

from torch import Tensor, nn


class Net(nn.Module):
    """`input_shape` and `num_classes` come from the data, and the rest from the config."""

    def __init__(self, input_shape: list[int], num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(math.prod(input_shape), width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs.flatten(1)))
