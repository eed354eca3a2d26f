from collections.abc import Sequence
from typing import Annotated

import torch
from torch import nn


class CNN(nn.Sequential):
    """Stages of 3x3 convolutions with BatchNorm. Each stage but the last halves the image."""

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        num_classes: int,
        stages: Sequence[Sequence[int]] = ((24,), (48, 48), (64,)),
        dropout: Annotated[float, "tunable"] = 0.25,
    ) -> None:
        channels, height, width = input_shape
        layers: list[nn.Module] = []
        for number, stage in enumerate(stages, 1):
            for position, outputs in enumerate(stage, 1):
                layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
                if position == len(stage) and number < len(stages) and min(height, width) > 1:
                    layers.append(nn.MaxPool2d(2))  # before BatchNorm, which then has less to do
                    height, width = height // 2, width // 2
                layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
                channels = outputs
        pool = max(1, min(height, width) // 7)  # keeps the head small for large images
        if pool > 1:
            layers.append(nn.AvgPool2d(pool))
        super().__init__()
        self.body = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout))
        self.head = nn.Linear(channels * (height // pool) * (width // pool), num_classes)
        self.to(memory_format=torch.channels_last)
