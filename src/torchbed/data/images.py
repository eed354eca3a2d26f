"""What all image data shares."""

from collections.abc import Sequence
from typing import Annotated, Any

from torch import nn

from torchbed.data import image_files
from torchbed.data.preprocessing import Normalise, Preprocessing
from torchbed.engine import Data, Role, Spec, UsageError
from torchbed.utils.hints import Count, Fraction, Positive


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
        drop_last: bool = False,
    ) -> None:
        super().__init__(batch_size=batch_size, num_workers=num_workers, drop_last=drop_last)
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

    @classmethod
    def preprocessor(cls, spec: Spec) -> nn.Module | None:
        return Normalise(spec) if cls._is_standard(spec) else None

    @classmethod
    def read_inputs(cls, path: str, spec: Spec) -> Any:
        """An image, or a folder of images."""
        if not cls._is_standard(spec):
            return super().read_inputs(path, spec)
        return image_files.read_unlabelled(path, spec["input_shape"], Preprocessing(spec))

    @classmethod
    def _is_standard(cls, spec: Spec) -> bool:
        """A subclass that preprocesses in its own way has to say how."""
        return cls.preprocessing is ImageData.preprocessing and "mean" in spec
