import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from torchbed.data.balance import balance
from torchbed.data.folds import Fold, Folds, count_folds, hold_out_fold
from torchbed.data.samples import UNLABELLED, class_of_each, inputs_and_labels
from torchbed.data.splits import hold_out, hold_out_computed
from torchbed.engine import Data, Fixed, Role, Spec, UsageError, order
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
        if is_dict_of_sets(train):
            if (val is None and val_fraction) or balanced or count_folds(folds, fold):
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
        self._split = val_fraction, split_seed, "data.val_fraction"
        self._split_spec: Spec = {}
        self._balanced = bool(balanced)
        if balanced and sample_weights is not None:
            raise UsageError("data.balanced and data.sample_weights both set the draw. Keep one.")
        kept = None
        if folds := count_folds(folds, fold):
            kept = self._hold_out_fold(folds, fold or 0, split_seed)
        elif val is None and val_fraction and is_map_style(train):
            is_computed = len(train) > order.LARGEST_STORED and sample_weights is None
            kept = self._hold_out(is_computed)
        self._is_held_out = kept is not None
        if self._is_held_out and callable(batch_sampler):
            self.batch_sampler = partial(_sampler_of_subset, batch_sampler)
        if kept is not None and sample_weights is not None:
            self.sample_weights = order.checked_weights(sample_weights, len(train))[kept]

    def _hold_out_fold(self, folds: int, fold: int, seed: int) -> list[int]:
        if self.val is not None:
            raise UsageError(
                "data.fold takes the validation from data.train. Put all samples outside the test "
                "there, and set data.val=null."
            )
        if not is_map_style(self.whole):
            raise UsageError("data.fold needs a Dataset with a length as data.train.")
        sides = hold_out_fold(len(self.whole), folds, fold, seed, self._each_label)
        self.train, self.val = (Subset(self.whole, indices.tolist()) for indices in sides)
        return self.train.indices

    def _hold_out(self, is_computed: bool) -> Any:
        """Sets both splits, and returns the indices of the training split."""
        splits: Any
        if is_computed:
            splits = hold_out_computed(len(self.whole), *self._split)
        else:
            splits = [indices.tolist() for indices in hold_out(len(self.whole), *self._split)]
        self.train, self.val = (Subset(self.whole, indices) for indices in splits)
        self._split_spec = {"computed_split": True} if is_computed else {}
        return splits[0]

    def setup(self, trained_on: Spec | None) -> Spec:
        if trained_on and self._split_spec and "computed_split" not in trained_on:
            self._hold_out(is_computed=False)  # The run keeps the split that its spec names.
        spec = trained_on or self._describe_all() | self.stated | self._split_spec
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
        return class_of_each(self.whole, lambda sample: self._parts(sample)[1])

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
