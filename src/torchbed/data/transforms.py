"""torchvision's transforms, run on each image with that sample's own seed."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional
from torchvision.tv_tensors import TVTensor

from torchbed.engine import BatchedDataset, UsageError, rng
from torchbed.utils.calls import accepts, build

log = logging.getLogger(__name__)

Preprocess = Callable[[Tensor, Tensor], Tensor]  # of a batch, with its seeds

NORMALIZE = (v1.Normalize, v2.Normalize)
# To try transforms for images of any size. Unlike in size and aspect, and large enough to crop.
TRIAL_SIZES = ((601, 803), (907, 701))


class Pipeline(nn.Module):
    """One key's transforms. Unless they set a size of their own, the middle is fitted to `size`.

    `shape` is that of the images, of which only the channels count with `any_size`. `resizing` is
    the spec's, for a network whose weights were trained with a crop and an interpolation.
    """

    def __init__(
        self,
        key: str,
        given: Any,
        shape: Sequence[int],
        any_size: bool,
        size: Sequence[int],
        resizing: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.key, self.size, self.resizing = key, list(size), resizing
        mode = v2.InterpolationMode(resizing["interpolation"]) if resizing else None
        self.interpolation = mode or v2.InterpolationMode.BILINEAR
        self.steps = list(_steps(key, given, {"size": self.size, "interpolation": mode}))
        norms = [step for step in self.steps if isinstance(step, NORMALIZE)]
        if norms[1:]:
            raise UsageError(f"{key} has Normalize twice. Keep one.")
        self.normalisation = (list(norms[0].mean), list(norms[0].std)) if norms else None

        sizes = TRIAL_SIZES if any_size else [tuple(shape[1:])]
        results = [self._try(torch.full((shape[0], *x), 128, dtype=torch.uint8)) for x in sizes]
        self.channels = len(results[0])
        self.white = 1 if results[0].is_floating_point() else 255
        found, *others = {tuple(result.shape[1:]) for result in results}
        self.sets_size = not others and found not in sizes
        if self.sets_size:
            self.size = list(found)

    def forward(self, images: Tensor) -> Tensor:
        """Takes one image in 8 bits, or for an export a batch in [0, 1]."""
        images = self._apply_steps(images)
        height, width = images.shape[-2:]
        if [height, width] == self.size and (self.sets_size or not self.resizing):
            return images
        resized = functional.resize(images, self._uncropped(height, width), self.interpolation)
        return functional.center_crop(resized, self.size)

    def over(self, source: Any, preprocess: Preprocess) -> "Transformed":
        return Transformed(source, self, preprocess)

    def for_export(self, normalise: nn.Module, shape: Sequence[int]) -> nn.Module:
        return TransformAndNormalise(self, normalise, shape)

    def _uncropped(self, height: int, width: int) -> list[int]:
        """The size from which the middle is cut. With `resizing`, it is rounded as in timm."""
        if not self.resizing:
            scale = max(self.size[0] / height, self.size[1] / width)
            return [math.ceil(side * scale - 1e-6) for side in (height, width)]
        least = [math.floor(side / self.resizing["crop_fraction"]) for side in self.size]
        if self.resizing["squashes"]:
            return least
        return [
            max(least[0], least[1] * height // width),
            max(least[1], least[0] * width // height),
        ]

    def _apply_steps(self, image: Any) -> Tensor:
        for step in self.steps:
            # For a tensor that only changes the class, which an export can't follow.
            if not (isinstance(step, v2.ToImage) and isinstance(image, Tensor)):
                image = step(image)
        if not isinstance(image, Tensor):
            return functional.pil_to_tensor(image)
        return image.as_subclass(Tensor) if isinstance(image, TVTensor) else image

    def _try(self, image: Tensor) -> Tensor:
        try:
            with rng.isolated(0):
                return self._apply_steps(image)
        except (TypeError, ValueError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"{self.key} fails on an 8-bit tensor shaped {tuple(image.shape)}: {reason} "
                "Use transforms that take one image and return one, as torchvision's v2 do."
            ) from error


class Transformed(BatchedDataset):
    """`source` has `labels`, and gives each `image(index)` in 8 bits."""

    def __init__(self, source: Any, pipeline: Pipeline, preprocess: Preprocess) -> None:
        self.source, self.pipeline, self.preprocess = source, pipeline, preprocess
        self.labels = source.labels
        self.paths = getattr(source, "paths", None)
        self.unreadable = getattr(source, "unreadable", [])

    def __len__(self) -> int:
        return len(self.labels)

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        images = []
        with rng.isolated(0):
            for index, seed in zip(indices.tolist(), seeds.tolist(), strict=True):
                rng.seed_everything(seed, rng.CPU)
                images.append(self._transform(index))
        return self.preprocess(torch.stack(images), seeds), self.labels[indices]

    def _transform(self, index: int) -> Tensor:
        try:
            image = self.pipeline(self.source.image(index))
        except ValueError as error:  # such as a crop that is larger than this image
            name = self.paths[index] if self.paths else f"image {index}"
            raise UsageError(f"{self.pipeline.key} fails on {name}: {error}") from error
        dtype = torch.uint8 if self.pipeline.white == 255 else torch.float32
        return functional.to_dtype(image, dtype, scale=True)


class TransformAndNormalise(nn.Module):
    """Takes images in [0, 1], each of `input_shape`."""

    def __init__(self, pipeline: Pipeline, normalise: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.pipeline, self.normalise, self.input_shape = pipeline, normalise, list(shape)

    def forward(self, images: Tensor) -> Tensor:
        return self.normalise(as_floats(self.pipeline(images)))


def make_pipelines(
    transform: Any,
    eval_transform: Any,
    shape: Sequence[int],
    any_size: bool,
    size: Sequence[int],
    resizing: Mapping[str, Any] | None,
) -> tuple[Pipeline, Pipeline]:
    """For training and for evaluation. One that sets no size takes the other's, else `size`."""
    evaluation = Pipeline("data.eval_transform", eval_transform, shape, any_size, size, resizing)
    training = Pipeline("data.transform", transform, shape, any_size, evaluation.size, resizing)
    if not evaluation.sets_size:
        evaluation.size = training.size
    if training.channels != evaluation.channels:
        raise UsageError(
            f"data.transform gives {training.channels} channel(s), and data.eval_transform "
            f"{evaluation.channels}. Put the step that changes them into both."
        )
    norms = training.normalisation, evaluation.normalisation
    if all(norms) and norms[0] != norms[1]:
        raise UsageError("data.transform and data.eval_transform differ in Normalize. Match them.")
    sizes = (*training.size, *evaluation.size)
    log.info("The images are %dx%d pixels in training, and %dx%d in evaluation.", *sizes)
    return training, evaluation


def as_floats(images: Tensor) -> Tensor:
    """In [0, 1], if they were in 8 bits."""
    return functional.to_dtype(images, torch.float32, scale=True)


def _steps(key: str, given: Any, offered: dict[str, Any]) -> Iterator[Callable[[Any], Any]]:
    """From one transform, or from a list or a dict of them. A factory takes from `offered`."""
    if isinstance(given, v1.Compose | v2.Compose):
        given = given.transforms
    if isinstance(given, list | tuple | Mapping):
        for name, step in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _steps(f"{key}.{name}", step, offered)
    elif isinstance(given, partial) and (isinstance(given.func, type) or accepts(given, "size")):
        yield from _steps(key, build(key, given, **offered), offered)
    elif given is not None:
        _check_step(key, given)
        if isinstance(given, NORMALIZE):
            yield as_floats
        yield given


def _check_step(key: str, step: Any) -> None:
    if not callable(step):
        raise UsageError(f"{key}={step} is no transform. Name its class: {key}._target_=...")
    if isinstance(step, v2.MixUp | v2.CutMix):
        raise UsageError(f"{key} mixes batches. In its place, set data.mixup or data.cutmix.")
    if isinstance(step, v2.ToDtype) and not step.scale and step.dtype != torch.uint8:
        raise UsageError(f"{key} would leave pixels up to 255. Add +{key}.scale=true")
