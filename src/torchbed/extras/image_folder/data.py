"""A folder of images with one folder per class, with or without splits above them."""

import hashlib
import logging
import os
import random
import re
from collections import Counter
from typing import Annotated

import torch

from torchbed.data import image_files as files
from torchbed.data.folds import hold_out_fold
from torchbed.data.images import ImageData
from torchbed.engine import Role, Spec
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import ForBaseClass, Fraction, Positive
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

ByClass = dict[str, list[str]]

SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
CHECKED_AT_START = 20_000  # in a larger folder, a bad file shows when it is first loaded


class ImageFolder(ImageData):
    any_size = True

    def __init__(
        self,
        root: Annotated[str | None, Role.INPUT_PATH, Role.SCORING],
        image_size: Positive = 64,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        skip_unreadable: bool = False,
        **options: ForBaseClass,
    ) -> None:
        super().__init__(**options)
        if not root:
            raise UsageError("data=image_folder needs its folder: data.root=PATH")
        self.root, self.shape = root, (3, image_size, image_size)
        self.test_fraction, self.skip_unreadable = test_fraction, skip_unreadable

    def setup(self, trained_on: Spec | None) -> Spec:
        if not os.path.isdir(self.root):
            raise UsageError(f"data.root={printable(self.root)} is not a folder.")
        folders = self._split_folders()
        splits = self._readable(self._index(folders or {"train": self.root}))
        classes = trained_on["classes"] if trained_on else sorted(splits["train"])
        if len(classes) < 2 or not splits["train"]:
            raise UsageError(
                f"data.root={printable(self.root)} has images of {len(splits['train'])} class(es). "
                "It needs root/CLASS/image.jpg or root/train/CLASS/image.jpg, for two or more."
            )
        if not folders:
            splits["test"] = self._carve(splits["train"], self.test_fraction, "test")
        if self.image_options.folds:
            splits["train"], splits["val"] = self._folded(splits["train"], splits.get("val", {}))
        elif not splits.get("val"):
            splits["val"] = self._carve(splits["train"], self.val_fraction, "val")
        spec = self.describe(self.shape, classes, trained_on)
        self.train, self.val, self.test = (
            self._dataset(name, splits.get(name, {}), spec) for name in SPELLINGS
        )
        spec["files"] = self._fingerprint()
        if self.image_options.eval_transform:  # an export needs one size to start from
            spec["example_shape"] = list((self.test or self.val or self.train).image(0).shape)
        if trained_on and trained_on.get("files") != spec["files"]:
            log.warning("The training split holds other files than the run trained on.")
        sizes = [f"{len(getattr(self, name) or ()):,} {name}" for name in SPELLINGS]
        names = printable(", ".join(classes[:6])) + (", ..." if classes[6:] else "")
        log.info("%d classes (%s); %s images.", len(classes), names, ", ".join(sizes))
        return self.complete_splits(spec)

    def _split_folders(self) -> dict[str, str]:
        """The folder of each split, or nothing where the classes lie directly in the root."""
        folders = [entry for entry in files.entries(self.root) if files.is_folder(entry)]
        found = {
            split: [entry.path for entry in folders if entry.name.lower() in spellings]
            for split, spellings in SPELLINGS.items()
        }
        others = [e.name for e in folders if not any(e.path in paths for paths in found.values())]
        if not found["train"]:
            if folders and not others:
                raise UsageError(f"data.root={printable(self.root)} has no train folder.")
            _refuse_misnamed_splits(folders)
            return {}
        # "train" may be a class beside "car" and "plane".
        has_partner = found["val"] or found["test"]
        if others and not _holds_classes(found["train"][0], allow_strays=bool(has_partner)):
            return {}
        for split, paths in found.items():
            if paths[1:]:
                raise UsageError(f"{printable(' and '.join(paths))} both mean {split}. Keep one.")
        if others:
            log.warning("Left out folders that are no split: %s", printable(", ".join(others)))
        return {split: paths[0] for split, paths in found.items() if paths}

    def _index(self, folders: dict[str, str]) -> dict[str, ByClass]:
        ignored: Counter[str] = Counter()
        splits: dict[str, ByClass] = {split: {} for split in folders}
        found = (
            (split, files.name_of(entry), path)
            for split, folder in folders.items()
            for entry in files.entries(folder)
            if files.is_folder(entry)
            for path in files.walk(entry.path, ignored, (os.path.realpath(folder),))
        )
        for split, name, path in files.with_progress("Indexing", found):
            splits[split].setdefault(name, []).append(path)
        files.report_ignored(ignored)
        for folder in folders.values():
            if loose := sum(files.is_image(e) and e.is_file() for e in files.entries(folder)):
                log.warning("Left out %d image(s) with no class in %s", loose, printable(folder))
        return splits

    def _readable(self, splits: dict[str, ByClass]) -> dict[str, ByClass]:
        paths = [path for split in splits.values() for group in split.values() for path in group]
        if not self.skip_unreadable:
            for message in files.find_unreadable(paths[:CHECKED_AT_START], None).values():
                raise UsageError(message + files.ADVICE)
            return splits
        bad = files.find_unreadable(paths, self.shape)
        for message in bad.values():
            log.warning("Skipped: %s", message)
        return {
            split: {
                name: good
                for name, group in by_class.items()
                if (good := [path for path in group if path not in bad])
            }
            for split, by_class in splits.items()
        }

    def _carve(self, train: ByClass, fraction: float, split: str) -> ByClass:
        """Moves a share of each class out of `train`, and always leaves it one image."""
        carved = {}
        for name, paths in train.items():
            count = min(max(1, round(len(paths) * fraction)), len(paths) - 1) if fraction else 0
            seed = f"{self.split_seed} {split} {name}".encode(errors="backslashreplace")
            generator = random.Random(seed)
            # Only random() is promised to stay the same across Python versions.
            order = sorted(range(len(paths)), key=lambda _: generator.random())
            carved[name] = [paths[index] for index in sorted(order[:count])]
            train[name] = [paths[index] for index in sorted(order[count:])]
        return carved

    def _folded(self, train: ByClass, val: ByClass) -> tuple[ByClass, ByClass]:
        """Divides the images of both anew, with one fold as the validation."""
        names, options = sorted(train.keys() | val.keys()), self.image_options
        pooled = [
            (label, path)
            for label, name in enumerate(names)
            for path in (*train.get(name, ()), *val.get(name, ()))
        ]
        labels = torch.tensor([label for label, _ in pooled])
        sides = hold_out_fold(len(pooled), options.folds, options.fold, self.split_seed, labels)
        train, val = {}, {}
        for split, indices in zip((train, val), sides, strict=True):
            for label, path in map(pooled.__getitem__, indices.tolist()):
                split.setdefault(names[label], []).append(path)
        return train, val

    def _dataset(self, split: str, by_class: ByClass, spec: Spec) -> files.ImageFiles | None:
        labels = {name: label for label, name in enumerate(spec["classes"])}
        for name, paths in by_class.items():
            if name not in labels and paths:
                raise UsageError(
                    f"Training never saw the class {printable(name)}, as in {printable(paths[0])}. "
                    f"{printable(suggest(name, labels))}"
                )
        paths = [path for name in sorted(by_class) for path in by_class[name]]
        targets = [labels[name] for name in sorted(by_class) for _ in by_class[name]]
        preprocess = self.preprocessing(spec, training=split == "train")
        shape = (3, *spec["input_shape"][1:])
        return files.ImageFiles(paths, targets, shape, preprocess) if paths else None

    def _fingerprint(self) -> str:
        names = [path.removeprefix(self.root) for path in self.train.paths]
        text = "\n".join(name.lstrip(os.sep).replace(os.sep, "/") for name in names)
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _holds_classes(folder: str, allow_strays: bool = False) -> bool:
    """Whether the folder looks like a split: its images lie in folders."""
    inside = files.entries(folder)
    has_classes = sum(map(files.is_folder, inside)) > 1
    return (has_classes and allow_strays) or not any(map(files.is_image, inside))


def _refuse_misnamed_splits(folders: list[os.DirEntry[str]]) -> None:
    """Or `seg_train` and `seg_test` would become the two classes."""
    train, other = (
        [e.name for e in folders if re.search(word, e.name.lower()) and _holds_classes(e.path)]
        for word in ("train", "val|test")
    )
    if train and other and train != other:
        raise UsageError(
            f"{printable(train[0])} and {printable(other[0])} look like splits, but would count as "
            "classes. Rename the splits to train, val and test, or give data.root one of them."
        )
