import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from torchbed.data.balance import balance
from torchbed.data.described import Groups, Samples
from torchbed.data.samples import UNLABELLED, class_of_each, inputs_and_labels
from torchbed.data.scanning import hash_first_samples, hash_samples, values_of
from torchbed.data.splits import Fold, Folds, Repeats, Splitter, refuse_missing_class, say_shared
from torchbed.engine import Data, Fixed, Role, Spec, UsageError, order, rng
from torchbed.engine.combined import is_dict_of_sets
from torchbed.engine.data import Sharded
from torchbed.engine.distributed import Ranks
from torchbed.engine.streams import first_items, is_map_style
from torchbed.utils.calls import build
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES
from torchbed.utils.text import printable, show

log = logging.getLogger(__name__)

SCANNED_SAMPLES = 10_000  # how far to look for the largest label
DEFINES_THE_TASK = Fixed("the weights and the scores rest on it")


class Custom(Data):
    """Any `Dataset` or loader. The input shape and the classes are read from the samples."""

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        num_classes: Positive | None = None,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        split_seed: Annotated[Count, Role.SPLIT] = 0,
        batch_size: Positive = 64,
        num_workers: Count = 0,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        train_collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        sample_weights: Any = None,
        sharded: Sharded = None,
        input_keys: Annotated[Sequence[str | int] | None, DEFINES_THE_TASK] = None,
        label_key: Annotated[str | int | None, DEFINES_THE_TASK] = None,
        ignore_index: Annotated[int | None, DEFINES_THE_TASK] = None,
        balanced: Annotated[bool | None, PLACES_SAMPLES] = None,
        folds: Folds = None,
        fold: Fold = None,
        batch_sampler: Any = None,
        ends_epoch: str | None = None,
        batch_factors: Mapping[str, int] | None = None,
        independent_repeats: Repeats = None,
        group: Annotated[str | None, Role.SPLIT] = None,
        time: Annotated[str | None, Role.SPLIT] = None,
    ) -> None:
        if train is None:
            raise UsageError(
                "data=custom needs a data set: data.train._target_=my_module.MyDataset"
            )
        for stage, split in {"train": train, "val": val, "test": test}.items():
            if isinstance(split, str):
                raise UsageError(
                    f"data.{stage}={split} is text. Did you mean data.{stage}._target_={split}?"
                )
        batching = (collate_fn, train_collate_fn, drop_last, sample_weights, sharded)
        drawing = (batch_sampler, ends_epoch, batch_factors)
        super().__init__(train, val, test, batch_size, num_workers, shuffle, *batching, *drawing)
        self.splitter = Splitter(
            val_fraction=val_fraction,
            seed=split_seed,
            folds=folds,
            fold=fold,
            independent_repeats=independent_repeats,
        )
        if is_dict_of_sets(train):
            if (val is None and val_fraction) or balanced or fold is not None:
                raise UsageError(
                    "Nothing is held out of a dict as data.train, and it can't be balanced. Give "
                    "a data.val, or set data.val_fraction=0. Leave out folds and data.balanced."
                )
            train = next(iter(train.values()), None)  # The first set stands for all in the spec.
        stated = {"input_keys": input_keys and list(input_keys), "label_key": label_key}
        stated["ignore_index"] = ignore_index
        self.stated: Spec = {name: value for name, value in stated.items() if value is not None}
        self.whole, self.num_classes = train, num_classes
        if is_map_style(train) and len(train) == 0:
            raise UsageError("data.train is empty. Check its arguments.")
        self._balanced = bool(balanced)
        if balanced and sample_weights is not None:
            raise UsageError("data.balanced and data.sample_weights both set the draw. Keep one.")
        if fold is not None and val is not None:
            raise UsageError(
                "data.fold takes the validation from data.train. Put all samples outside the test "
                "there, and set data.val=null."
            )
        if fold is not None and not is_map_style(train):
            raise UsageError("data.fold needs a Dataset with a length as data.train.")
        is_wanted = fold is not None or (val is None and val_fraction > 0)
        self._is_held_out = is_wanted and is_map_style(train)
        if (group or time) and not self._is_held_out:
            raise UsageError(
                "data.group and data.time choose the validation that is held out of a Dataset as "
                "data.train, and here none is. Leave them out, or set data.val=null."
            )
        self._group, self._time, self._weights_of_whole = group, time, sample_weights
        if self._is_held_out and callable(batch_sampler):
            self.batch_sampler = partial(_sampler_of_subset, batch_sampler)

    def setup(self, trained_on: Spec | None) -> Spec:
        with rng.isolated(0):  # Reading a sample may draw random numbers.
            of_split = self._hold_out(trained_on) if self._is_held_out else {}
            spec = self._check(trained_on or self._describe_all() | self.stated | of_split)
            self._compare_given_splits()
        return spec

    def _hold_out(self, trained_on: Spec | None) -> Spec:
        """Sets the training and the validation split."""
        size, weights = len(self.whole), self._weights_of_whole
        is_plain = weights is None and not (self.splitter.folds or self._group or self._time)
        is_large = size > order.LARGEST_STORED
        # A run keeps the kind of split that its spec names.
        is_computed = "computed_split" in trained_on if trained_on else is_large and is_plain
        sides: Any
        if is_computed:
            sides = self.splitter.split_large(self, size)
        else:
            split = self.splitter.split(self, self._scan(is_large))
            sides = [split[stage].tolist() for stage in ("train", "val")]
        if is_large and not self.splitter.independent_repeats:
            log.warning(
                "data.train is too large to search for copies. Give a data.val if it has any."
            )
        self.train, self.val = (Subset(self.whole, indices) for indices in sides)
        if weights is not None:
            self.sample_weights = order.checked_weights(weights, size)[sides[0]]
        return {"computed_split": True} if is_computed else {}

    def _scan(self, is_large: bool) -> Samples:
        samples = Samples(len(self.whole), classes=_class_names(self.whole))
        # Without copies to find, the hashes serve only if the data changes, and must be quick.
        if self.splitter.independent_repeats and not is_large:
            is_large = len(hash_first_samples(self.whole)) < samples.size
        if not is_large:
            samples.contents = hash_samples(self.whole, self.num_workers)
        if (self.splitter.folds or self._group) and self._each_label is not None:
            samples.targets = self._each_label.numpy()
        if self._group:
            samples.groups = Groups.of(map(str, values_of(self.whole, self._group, "data.group")))
        if self._time:
            times = values_of(self.whole, self._time, "data.time")
            if any(isinstance(each, str) or each is None or each != each for each in times):
                raise UsageError(
                    f"data.time={self._time} must hold a number or a date for each sample."
                )
            samples.times = np.unique(times, return_inverse=True)[1]
        return samples

    def _compare_given_splits(self) -> None:
        """Says what the splits share with the training, and refuses those that lack a class."""
        if not is_map_style(self.whole):
            return
        train = self.train if self._is_held_out else self.whole
        splits = [(x, each) for x in ("val", "test") for each in _named(getattr(self, x))]
        splits = [(stage, each) for stage, each in splits if is_map_style(each) and len(each)]
        given = splits[self._is_held_out :]
        self.split_record = {key: x for key, x in self.split_record.items() if key != "shared"}
        if given and not self.splitter.independent_repeats:
            trained = hash_first_samples(train)
            for stage, split in given:
                own = hash_first_samples(split)
                is_complete = (len(trained), len(own)) == (len(train), len(split))
                say_shared(self, stage, own, trained, is_complete)
        if "every_class" in self.task_needs and self._each_label is not None:
            ignored = self.stated.get("ignore_index", UNLABELLED)
            known = self._each_label[self._each_label != ignored]
            whole = Samples(len(known), targets=known.numpy(), classes=_class_names(self.whole))
            for stage, split in splits:
                if (labels := class_of_each(split, self._label_of)) is not None:
                    refuse_missing_class(self, stage, labels.numpy(), whole)

    def _check(self, spec: Spec) -> Spec:
        for name, value in self.stated.items():
            if spec.get(name) != value:
                raise UsageError(
                    f"data.{name}={show(value)}, but the checkpoint was trained with "
                    f"{show(spec.get(name))}. Keep that, or start a new run with weights_path=..."
                )
        if "mean" in self.task_needs:
            mean, std = self.task_needs["mean"], self.task_needs.get("std")
            log.info("The network expects inputs normalised with mean %s and std %s.", mean, std)
        if self._balanced or self.task_needs.get("class_counts"):
            spec = self._balance(spec) | spec
        if "classes" not in spec:
            return spec
        for stage in ("train", "val", "test"):
            splits = [self.whole] if stage == "train" else _named(getattr(self, stage))
            for names in filter(None, map(_class_names, splits)):
                if names != spec["classes"]:
                    odd = sorted(set(names) ^ set(spec["classes"]))[:3] or ["their order"]
                    raise UsageError(
                        f"The classes of data.{stage} differ from the training's "
                        f"({printable(', '.join(odd))}), and so would its labels. Give all splits "
                        "the same classes, or use data=image_folder, which labels by name."
                    )
        return spec

    def _balance(self, spec: Spec) -> Spec:
        labels = self._each_label if is_map_style(self.whole) else None
        if labels is None or not spec.get("num_classes"):
            raise UsageError(
                "Balancing needs a Dataset with one class for each sample as data.train. For "
                "other data, give data.sample_weights or a list as model.class_weights."
            )
        if self._is_held_out:
            labels = labels[list(self.train.indices)]
        labels = labels.masked_fill(labels == spec.get("ignore_index", UNLABELLED), UNLABELLED)
        return balance(self, labels, spec["num_classes"], self._balanced)

    @cached_property
    def _each_label(self) -> torch.Tensor | None:
        return class_of_each(self.whole, self._label_of)

    def _label_of(self, sample: Any) -> Any:
        return self._parts(sample)[1]

    def _describe_all(self) -> Spec:
        """A sharded stream shows each rank other labels, and may show one no sample at all."""
        specs = [self._describe()]
        if not is_map_style(self.whole):
            specs = Ranks().all_gather_object(specs[0])
        spec = max(specs, key=len)
        if "labels" in spec:
            labels = {label for each in specs for label in each.pop("labels", ())}
            spec["num_classes"] = _count_classes(sorted(labels))
        return spec

    def _describe(self) -> Spec:
        dataset = getattr(self.whole, "dataset", None) if not is_map_style(self.whole) else None
        dataset = dataset if is_map_style(dataset) else self.whole
        first = self._samples(dataset, 1)
        if not first:
            return {"num_classes": self.num_classes}
        inputs, label = self._parts(first[0], needs_label=True)
        if hasattr(inputs, "getpixel") and not self.collate_fn:
            raise UsageError(
                "data.train gives PIL images. Add a transform that ends in tensors: "
                "data.train.transform._target_=torchvision.transforms.ToTensor"
            )
        if isinstance(dataset, list) and (isinstance(label, int) or getattr(label, "ndim", 1) == 0):
            log.warning("data.train is a list, so its entries count as batches. Pass a Dataset.")
        spec = self._describe_labels(dataset, label)
        if self._is_held_out and not _is_same(inputs, self._parts(self.whole[0])[0]):
            log.warning("data.train is random, and so is its held-out part. Give a data.val.")
        if names := _class_names(dataset):
            spec["classes"] = names
        if hasattr(inputs, "shape") and not self.collate_fn:
            is_batch = not is_map_style(dataset) and not isinstance(dataset, IterableDataset)
            spec["input_shape"] = list(inputs.shape[is_batch:])
            spec["integer_input"] = not torch.as_tensor(inputs).is_floating_point()
        return spec

    def _describe_labels(self, dataset: Any, label: Any) -> Spec:
        stated = self.num_classes or len(_class_names(dataset)) or None
        is_number = isinstance(label, int) or hasattr(label, "dtype")
        if stated or not is_number or torch.as_tensor(label).is_floating_point():
            return {"num_classes": stated}
        others = [self.test] if self._is_held_out else [self.val, self.test]
        splits = [each for split in others for each in _named(split) if is_map_style(each)]
        labels = torch.cat([self._labels(split) for split in (dataset, *splits)])
        ignored = self.stated.get("ignore_index", UNLABELLED)
        labels = labels[(labels != UNLABELLED) & (labels != ignored)]
        return {"labels": labels.unique().tolist()}  # for `_describe_all`

    def _labels(self, dataset: Any) -> torch.Tensor:
        if len(getattr(dataset, "tensors", ())) > 1 and not self._names_parts():
            return dataset.tensors[1].long().unique()
        labels = [self._parts(x)[1] for x in self._samples(dataset, SCANNED_SAMPLES)]
        found = [torch.as_tensor(label).long().unique() for label in labels if label is not None]
        return torch.cat([*found, torch.zeros(0, dtype=torch.long)])

    def _parts(self, sample: Any, needs_label: bool = False) -> tuple[Any, Any]:
        """Its inputs and label. Named keys are those of a batch, so collating may make them."""
        has_samples = is_map_style(self.whole) or isinstance(self.whole, IterableDataset)
        if self._names_parts() and self.collate_fn and has_samples:
            sample = self.collate_fn([sample])
        return inputs_and_labels(sample, self.stated, warn=False, needs_label=needs_label)

    def _names_parts(self) -> bool:
        return "input_keys" in self.stated or "label_key" in self.stated

    def _samples(self, dataset: Any, count: int) -> list[Any]:
        if not is_map_style(dataset):
            return first_items(dataset, count)
        # From both ends and evenly between them, since data is often sorted by class.
        indices = torch.linspace(0, len(dataset) - 1, min(count, len(dataset)), dtype=torch.float64)
        return [dataset[index] for index in indices.round().long().tolist()]


def _sampler_of_subset(factory: Callable[..., Any], subset: Any, batch_size: int) -> Any:
    try:
        return build("data.batch_sampler", factory, subset, batch_size=batch_size)
    except AttributeError as error:
        if error.obj is not subset:
            raise
        raise UsageError(
            f"The validation is held out of data.train, so data.batch_sampler gets a Subset, which "
            f"has no {error.name}. Give a data.val, or use the Subset's dataset and indices."
        ) from error


def _named(split: Any) -> list[Any]:
    return list(split.values()) if isinstance(split, Mapping) else [split]


def _class_names(split: Any) -> list[str]:
    while isinstance(split, DataLoader | Subset):
        split = split.dataset
    names = getattr(split, "classes", None)
    return [str(name) for name in names] if isinstance(names, Iterable) else []


def _is_same(inputs: Any, again: Any) -> bool:
    return not hasattr(inputs, "shape") or inputs.tolist() == again.tolist()


def _count_classes(labels: list[int]) -> int:
    """From the sorted labels that occur."""
    if labels and labels[0] < 0:
        raise UsageError(
            f"The data has the label {labels[0]}, but classes count up from 0. If it marks what "
            f"doesn't count, set data.ignore_index={labels[0]}."
        )
    *others, largest = labels or [0]
    log.info("The labels go up to %d, so data.num_classes is taken as %d.", largest, largest + 1)
    if others and largest > others[-1] + 1 and largest >= 2 * len(labels):
        log.warning(
            "The labels jump from %d to %d. If %d marks what doesn't count, set "
            "data.ignore_index=%d, and else data.num_classes=%d.",
            *(others[-1], largest, largest, largest, largest + 1),
        )
    return largest + 1
