"""A folder of images with one folder per class, with or without splits above them."""

import hashlib
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from torchbed.data import hashes
from torchbed.data import image_files as files
from torchbed.data.described import Groups, Samples
from torchbed.data.images import ImageData, Size
from torchbed.data.splits import Split
from torchbed.engine import Role, Spec
from torchbed.utils.errors import UsageError, suggest
from torchbed.utils.hints import ForBaseClass, Fraction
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
        image_size: Size = 64,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.1,
        skip_unreadable: bool = False,
        group: Annotated[str | None, Role.SPLIT] = None,
        **options: ForBaseClass,
    ) -> None:
        super().__init__(**options)
        if not root:
            raise UsageError("data=image_folder needs its folder: data.root=PATH")
        self.root, self.image_size = root, image_size
        self.skip_unreadable, self.group = skip_unreadable, group
        self.splitter = replace(self.splitter, draw="per_class", test_fraction=test_fraction)

    def setup(self, trained_on: Spec | None) -> Spec:
        if not os.path.isdir(self.root):
            raise UsageError(f"data.root={printable(self.root)} is not a folder.")
        self.shape = (3, *self.size_for(self.image_size, trained_on))
        folders = self._split_folders()
        splits = self._readable(self._index(folders or {"train": self.root}))
        classes = trained_on["classes"] if trained_on else sorted(splits["train"])
        if len(classes) < 2 or not splits["train"]:
            raise UsageError(
                f"data.root={printable(self.root)} has images of {len(splits['train'])} class(es). "
                "It needs root/CLASS/image.jpg or root/train/CLASS/image.jpg, for two or more."
            )
        spec = self.describe(self.shape, classes, trained_on)
        split = self._divide(splits, spec, holds_out_test=not folders)
        spec["files"] = self._fingerprint()
        if self.image_options.eval_transform or "resizing" in spec:  # An export needs one size.
            spec["example_shape"] = list((self.test or self.val or self.train).image(0).shape)
        if trained_on and trained_on.get("files") != spec["files"]:
            split.refuse_unless_recorded(self.root)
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

    def _divide(self, splits: dict[str, ByClass], spec: Spec, holds_out_test: bool) -> Split:
        """Sets the three splits. With folds, a given validation joins the training first."""
        joined = ["train", "val"] if self.splitter.folds else ["train"]
        listed = {"train": _labelled([splits.get(name, {}) for name in joined], spec)}
        listed |= {x: _labelled([splits[x]], spec) for x in splits if splits[x] and x not in joined}
        # They are hashed together, since a file is read whole only beside one that is like it.
        contents = hashes.of_files([path for paths, _ in listed.values() for path in paths])
        ends = np.cumsum([len(paths) for paths, _ in listed.values()])
        samples = {
            stage: self._samples(*listed[stage], own, spec)
            for stage, own in zip(listed, np.split(contents, ends[:-1]), strict=True)
        }
        given = {*listed} if holds_out_test else {*listed, "test"}
        split = self.splitter.split(self, samples["train"], given)
        for stage in SPELLINGS:
            if stage in listed and stage != "train":
                split.add_given(stage, samples[stage])
                paths, labels = listed[stage]
            else:
                paths, labels = ([each[n] for n in split[stage]] for each in listed["train"])
            preprocess = self.preprocessing(spec, training=stage == "train")
            shape = (3, *spec["input_shape"][1:])
            setattr(
                self, stage, files.ImageFiles(paths, labels, shape, preprocess) if paths else None
            )
        return split

    def _samples(
        self, paths: list[str], labels: list[int], contents: np.ndarray, spec: Spec
    ) -> Samples:
        names = list(map(self._name, paths))
        groups = Groups.of(_group_of(name, self.group) for name in names) if self.group else None
        known = contents, np.array(labels), spec["classes"], groups
        return Samples(len(paths), *known, names=hashes.of_texts(names), source=self.root)

    def _name(self, path: str) -> str:
        return path.removeprefix(self.root).lstrip(os.sep).replace(os.sep, "/")

    def _fingerprint(self) -> str:
        text = "\n".join(map(self._name, self.train.paths))
        return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _labelled(splits: list[ByClass], spec: Spec) -> tuple[list[Any], list[Any]]:
    """The paths of these splits, class by class, and their labels."""
    label_of = {name: label for label, name in enumerate(spec["classes"])}
    paths, labels = [], []
    for name in sorted(set().union(*splits)):
        own = [path for split in splits for path in split.get(name, ())]
        if name not in label_of:
            raise UsageError(
                f"Training never saw the class {printable(name)}, as in {printable(own[0])}. "
                f"{printable(suggest(name, label_of))}"
            )
        paths += own
        labels += [label_of[name]] * len(own)
    return paths, labels


def _group_of(name: str, pattern: str) -> str:
    """`name` is the image's path below the root."""
    try:
        found = re.search("([^/]+)/[^/]+$" if pattern == "folder" else pattern, name)
    except re.error as error:
        raise UsageError(f"data.group={pattern} is no regular expression: {error}.") from None
    if not found:
        raise UsageError(
            printable(f"data.group={pattern} finds nothing in {name}. Give a pattern that fits ")
            + "each image's path, or data.group=folder for the folder that it lies in."
        )
    return "/".join(map(str, found.groups())) or found[0]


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
