"""What all image data shares: augmentation and normalisation by the batch."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn import functional

from torchbed.engine import Data, Role, Spec, UsageError
from torchbed.utils.hints import Count, Fraction, Positive


class Preprocessing:
    """From a batch of 8-bit images to the network's input."""

    def __init__(self, spec: Spec, flip: bool = False, padding: int = 0, white: int = 255) -> None:
        mean, std = (torch.tensor(spec[name]).view(-1, 1, 1) for name in ("mean", "std"))
        self.scale, self.shift = 1 / (white * std), -mean / std
        self.flip, self.padding = flip, padding

    def move_to(self, device: torch.device) -> None:
        self.scale, self.shift = self.scale.to(device), self.shift.to(device)

    def __call__(self, images: Tensor, seeds: Tensor) -> Tensor:
        if self.flip:
            images = torch.where((seeds % 2 == 1).view(-1, 1, 1, 1), images.flip(3), images)
        if self.padding:
            images = self._crop(images, seeds)
        return images.float().mul_(self.scale).add_(self.shift)

    def _crop(self, images: Tensor, seeds: Tensor) -> Tensor:
        count, _, height, width = images.shape
        device, offsets = images.device, 2 * self.padding + 1
        top, left = (((seeds >> bits) % offsets).view(-1, 1, 1) for bits in (1, 32))
        rows = top + torch.arange(height, device=device)[:, None]
        columns = left + torch.arange(width, device=device)
        samples = torch.arange(count, device=device).view(-1, 1, 1)
        padded = functional.pad(images, [self.padding] * 4)
        return padded[samples, :, rows, columns].permute(0, 3, 1, 2)


class ImageData(Data):
    """The options of every image data set."""

    def __init__(
        self,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.5,),
        flip: bool = False,
        crop_padding: Count = 0,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        split_seed: Annotated[Count, Role.SPLIT] = 0,
        batch_size: Positive = 64,
        num_workers: Count = 0,
    ) -> None:
        super().__init__(batch_size=batch_size, num_workers=num_workers)
        self.mean, self.std = list(mean), list(std)
        self.flip, self.crop_padding = flip, crop_padding
        self.val_fraction, self.split_seed = val_fraction, split_seed

    def describe(
        self, shape: Sequence[int], classes: Sequence[str], trained_on: Spec | None
    ) -> Spec:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, shape[0]) or (name == "std" and min(values) <= 0):
                raise UsageError(
                    f"data.{name}={values} needs one value, or one for each of {shape[0]} "
                    "channel(s), and a std must be above 0."
                )
        spec: dict[str, Any] = {"input_shape": list(shape), "mean": self.mean, "std": self.std}
        for name, value in spec.items():
            if trained_on and trained_on.get(name) != value:
                raise UsageError(
                    f"The data's {name} is {value}, but the checkpoint was trained with "
                    f"{trained_on.get(name)}. Keep that, or start a new run with weights_path=..."
                )
        return {**spec, "classes": list(classes), "num_classes": len(classes), "all_labelled": True}

    def preprocessing(self, spec: Spec, training: bool, white: int = 255) -> Preprocessing:
        return Preprocessing(spec, training and self.flip, training * self.crop_padding, white)
