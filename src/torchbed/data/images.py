"""What all image data shares."""

import logging
import statistics
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from torch import nn

from torchbed.data import image_files
from torchbed.data.balance import balance
from torchbed.data.mixing import Mixed
from torchbed.data.preprocessing import Normalise, Preprocessing
from torchbed.data.splits import Fold, Folds, Repeats, Splitter
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.utils.hints import Amount, Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES

log = logging.getLogger(__name__)

IN_THE_WEIGHTS = Fixed("the weights were trained with it")
UNCHANGED = {"mean": [0.0], "std": [1.0]}  # for images that their transforms have normalised

Size = Positive | Literal["auto"]  # auto: that of the network's weights


class ImageOptions(NamedTuple):
    """What `complete_splits` acts on."""

    transform: Any = None
    eval_transform: Any = None
    mixup: float = 0
    cutmix: float = 0
    balanced: bool = False
    folds: int = 0
    size: int | str = 0  # to resize to; 0 keeps the images' own


class ImageData(Data):
    """The options of every image data set.

    A subclass's `setup` calls `describe`, makes the splits, and returns `complete_splits(spec)`.
    """

    any_size = False  # whether transforms get each image at its own size
    _pipelines: tuple[Any, Any] | None = None  # for training and for evaluation
    _mixed_split: Mixed | None = None
    _is_completed = False

    def __init__(
        self,
        mean: Sequence[float] | None = (0.5,),
        std: Sequence[float] | None = (0.5,),
        flip: bool = False,
        crop_padding: Count = 0,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        split_seed: Annotated[Count, Role.SPLIT] = 0,
        batch_size: Positive = 64,
        num_workers: Count = 0,
        drop_last: bool = False,
        transform: Any = None,
        eval_transform: Annotated[Any, Role.SCORING] = None,
        mixup: Amount | None = None,
        cutmix: Amount | None = None,
        balanced: Annotated[bool | None, PLACES_SAMPLES] = None,
        folds: Folds = None,
        fold: Fold = None,
        image_size: Annotated[Size | None, Role.SCORING] = None,
        independent_repeats: Repeats = None,
        crop_fraction: Annotated[Amount | None, IN_THE_WEIGHTS] = None,
    ) -> None:
        super().__init__(batch_size=batch_size, num_workers=num_workers, drop_last=drop_last)
        self.mean, self.std = (None if x is None else list(x) for x in (mean, std))
        self.flip, self.crop_padding = flip, crop_padding
        self.crop_fraction = crop_fraction
        self.splitter = Splitter(
            val_fraction=val_fraction,
            seed=split_seed,
            folds=folds,
            fold=fold,
            independent_repeats=independent_repeats,
        )
        self.image_options = ImageOptions(
            transform,
            eval_transform,
            mixup or 0,
            cutmix or 0,
            bool(balanced),
            self.splitter.folds or 0,
            image_size or 0,
        )

    def describe(
        self, shape: Sequence[int], classes: Sequence[str], trained_on: Spec | None
    ) -> Spec:
        spec: dict[str, Any] = {"input_shape": list(shape)}
        options = self.image_options
        size = self.size_for(options.size, trained_on) if options.size else list(shape[1:])
        resizing = self._resizing(trained_on, self.any_size or size != list(shape[1:]))
        if options.transform or options.eval_transform or options.size or resizing:
            spec = {"input_shape": self._make_pipelines(shape, size, resizing)}
            spec |= {"raw_shape": list(shape), "has_eval_transform": bool(options.eval_transform)}
            spec |= {"resizing": resizing} if resizing else {}
        compared = {"input_shape": spec["input_shape"]}
        for name in ("mean", "std"):
            compared[name] = self._normalisation(name, spec["input_shape"][0], trained_on)
        for name, value in compared.items():
            if trained_on and trained_on.get(name) != value:
                raise UsageError(
                    f"The data's {name} is {value}, but the checkpoint was trained with "
                    f"{trained_on.get(name)}. Keep that, or start a new run with weights_path=..."
                )
        spec |= compared
        return {**spec, "classes": list(classes), "num_classes": len(classes), "all_labelled": True}

    def size_for(self, side: int | str, trained_on: Spec | None) -> list[int]:
        """The height and the width that `data.image_size` stands for."""
        if isinstance(side, int):
            return [side, side]
        size = trained_on["input_shape"][1:] if trained_on else self.task_needs.get("size")
        if not size:
            raise UsageError("The network names no size for its inputs. Set data.image_size.")
        return list(size)

    def complete_splits(self, spec: Spec) -> Spec:
        """Adds the transforms, the balancing and the mixing to the splits."""
        options, self._is_completed = self.image_options, True
        if self._pipelines:
            for name in ("train", "val", "test"):
                setattr(self, name, self._transformed(getattr(self, name), spec, name == "train"))
        if options.balanced or self.task_needs.get("class_counts"):
            spec = spec | balance(self, self.train.labels, spec["num_classes"], options.balanced)
        if options.mixup or options.cutmix:
            mixing = options.mixup, options.cutmix, self.sample_weights
            self._mixed_split = Mixed(self.train, spec["num_classes"], *mixing)
        return spec

    def train_split(self, epoch: int) -> Any:
        if any(self.image_options) and not self._is_completed:
            raise UsageError(
                f"{type(self).__name__} has a setup of its own, which ignores folds, transforms, "
                "mixing and balancing. Leave those keys out, or follow InMemoryImages.setup."
            )
        return self._mixed_split or self.train

    def preprocessing(self, spec: Spec, training: bool, white: int = 255) -> Preprocessing:
        return Preprocessing(spec, training and self.flip, training * self.crop_padding, white)

    @classmethod
    def preprocessor(cls, spec: Spec, eval_transform: Any = ...) -> nn.Module | None:
        if not cls._is_standard(spec):
            return None
        if not (pipeline := cls._eval_pipeline(spec, eval_transform)):
            return Normalise(spec)
        shape = spec.get("example_shape") or spec.get("raw_shape") or spec["input_shape"]
        return pipeline.for_export(Normalise(_after(pipeline, spec)), shape)

    @classmethod
    def read_inputs(cls, path: str, spec: Spec, eval_transform: Any = ...) -> Any:
        """An image, or a folder of images."""
        if not cls._is_standard(spec):
            return super().read_inputs(path, spec)
        if not (pipeline := cls._eval_pipeline(spec, eval_transform)):
            return image_files.read_unlabelled(path, spec["input_shape"], Preprocessing(spec))
        shape = spec.get("raw_shape") or spec["input_shape"]
        files = image_files.read_unlabelled(path, shape, Preprocessing(spec))
        files.any_size = cls.any_size
        return pipeline.over(files, Preprocessing(_after(pipeline, spec), white=pipeline.white))

    @classmethod
    def _is_standard(cls, spec: Spec) -> bool:
        """A subclass that preprocesses in its own way has to say how."""
        return cls.preprocessing is ImageData.preprocessing and "mean" in spec

    @classmethod
    def _eval_pipeline(cls, spec: Spec, transform: Any) -> Any:
        """None where the images come at the network's size, with no transform to run."""
        if transform is ...:
            if spec.get("has_eval_transform"):
                raise UsageError(f"Give {cls.__name__}'s class methods the run's eval_transform.")
            transform = None
        shape, size = spec.get("raw_shape") or spec["input_shape"], spec["input_shape"][1:]
        if not (transform or "resizing" in spec) and (cls.any_size or shape[1:] == size):
            return None
        from torchbed.data.transforms import Pipeline

        return Pipeline(
            "data.eval_transform", transform, shape, cls.any_size, size, spec.get("resizing")
        )

    def _resizing(self, trained_on: Spec | None, is_resized: bool) -> dict[str, Any] | None:
        """How images are fitted to their size: as in the checkpoint, or as the network expects."""
        if trained_on:
            return trained_on.get("resizing")
        if not (is_resized and "resizing" in self.task_needs):
            if self.crop_fraction:
                raise UsageError(
                    "data.crop_fraction needs resized images, and a network that names its crop."
                )
            return None
        resizing = dict(self.task_needs["resizing"])
        crop = resizing["crop_fraction"] = self.crop_fraction or resizing["crop_fraction"]
        log.info("Resizing is %s. The crop keeps %s of a side.", resizing["interpolation"], crop)
        return resizing

    def _make_pipelines(self, shape: Sequence[int], size: list[int], resizing: Any) -> list[int]:
        """Returns the shape of the evaluation's images."""
        from torchbed.data.transforms import make_pipelines

        given = self.image_options.transform, self.image_options.eval_transform
        training, evaluation = make_pipelines(*given, shape, self.any_size, size, resizing)
        self._pipelines = training, evaluation
        if stated := training.normalisation or evaluation.normalisation:
            self.mean, self.std = stated
            log.info("data.mean and data.std are taken from Normalize: %s and %s.", *stated)
        return [evaluation.channels, *evaluation.size]

    def _normalisation(self, name: str, channels: int, trained_on: Spec | None) -> list[float]:
        """The mean or the std. Left open, it is the checkpoint's, or what the network expects."""
        values, expected = getattr(self, name), list(self.task_needs.get(name, ()))
        if expected and len(expected) != channels:
            expected = [round(statistics.fmean(expected), 6)]
        if values is None and trained_on:
            values = trained_on[name]
        elif values is None:
            if not (values := expected):
                raise UsageError(f"The network names no {name} for its inputs. Set data.{name}.")
            log.info("data.%s is that of the network's weights: %s", name, values)
        elif expected and values != expected:
            log.info("data.%s is %s, though the network's weights had %s.", name, values, expected)
        if len(values) not in (1, channels) or (name == "std" and min(values) <= 0):
            raise UsageError(
                f"data.{name}={values} needs one value, or one for each of {channels} "
                "channel(s), and a std must be above 0."
            )
        return values

    def _transformed(self, split: Any, spec: Spec, training: bool) -> Any:
        assert self._pipelines
        pipeline = self._pipelines[0 if training else 1]
        comes_ready = self.any_size or pipeline.size == spec["raw_shape"][1:]
        if split is None or (comes_ready and not pipeline.steps and not pipeline.resizing):
            return split
        preprocess = self.preprocessing(_after(pipeline, spec), training, pipeline.white)
        return pipeline.over(split, preprocess)


def _after(pipeline: Any, spec: Spec) -> Spec:
    """The spec for what is left to do after the pipeline."""
    return spec | UNCHANGED if pipeline.normalisation else spec
