"""The data class: reads the file, splits its rows, and fits the features to the training rows."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from torch import nn

from torchbed.data import hashes
from torchbed.data.balance import balance
from torchbed.data.described import Groups, Samples
from torchbed.data.splits import Fold, Folds, Repeats, Split, Splitter
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.extras.tables import features, totals
from torchbed.extras.tables.cells import Cells, Notation
from torchbed.extras.tables.columns import (
    ColumnFitter,
    Name,
    Values,
    encode,
    hash_rows,
    read_columns,
)
from torchbed.extras.tables.features import Features
from torchbed.extras.tables.file import Dialect, TableFile
from torchbed.extras.tables.parsing import DateOrder, Decimal
from torchbed.extras.tables.rows import Rows
from torchbed.extras.tables.summary import log_rows
from torchbed.extras.tables.target import find_classes, read_target
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

MAKES_FEATURES = Fixed("the weights and the scores rest on it")
Names = Annotated[Sequence[Name], MAKES_FEATURES]


class Table(Data):
    def __init__(
        self,
        path: Annotated[str, Role.INPUT_PATH, Role.SCORING],
        target: Annotated[Name, MAKES_FEATURES],
        test_path: Annotated[str | None, Role.INPUT_PATH, Role.SPLIT] = None,
        regression: Annotated[bool | None, MAKES_FEATURES] = None,
        ignore: Names = (),
        categorical: Names = (),
        numeric: Names = (),
        max_categories: Annotated[Positive, MAKES_FEATURES] = 100,
        group: Annotated[Name | None, Role.SPLIT] = None,
        test_fraction: Annotated[Fraction, Role.SPLIT] = 0.15,
        val_fraction: Annotated[Fraction, Role.SPLIT] = 0.15,
        split_seed: Annotated[Count, Role.SPLIT] = 0,
        folds: Folds = None,
        fold: Fold = None,
        balanced: Annotated[bool | None, PLACES_SAMPLES] = None,
        missing: Annotated[Sequence[str | float], MAKES_FEATURES] = (),
        decimal: Annotated[Decimal | None, Role.SCORING] = None,
        encoding: Annotated[str | None, Role.SCORING] = None,
        skip_rows: Annotated[Count | None, Role.SCORING] = None,
        quoted: Annotated[bool, Role.SCORING] = True,
        batch_size: Positive = 64,
        drop_last: bool = False,
        time: Annotated[Name | None, Role.SPLIT] = None,
        independent_repeats: Repeats = None,
        header: Annotated[bool | None, Role.SCORING] = None,
        date_order: Annotated[DateOrder | None, Role.SCORING] = None,
    ) -> None:
        super().__init__(batch_size=batch_size, drop_last=drop_last)
        self.path, self.test_path, self.target = path, test_path, str(target)
        self.regression, self.balanced = regression, bool(balanced)
        stated = {"ignore": ignore, "categorical": categorical, "numeric": numeric}
        self.group, self.fitter = group, ColumnFitter(self.target, group, stated, max_categories)
        self.time = time
        self.splitter = Splitter(
            draw="stratified",
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            seed=split_seed,
            folds=folds,
            fold=fold,
            independent_repeats=independent_repeats,
        )
        self.dialect = Dialect(encoding, skip_rows, quoted, header)
        self.notation = Notation(missing, decimal, date_order)

    def setup(self, trained_on: Spec | None) -> Spec:
        file = TableFile(self.path, self.dialect, [self.target])
        if not trained_on:
            file.refuse_doubtful_header(self.target, "data.target")
        holds_texts = self.fitter.places(file, "ignore") + self.fitter.places(file, "categorical")
        cells = Cells(file, self.notation, holds_texts)
        totals.refuse_by_name(file)
        spec: Spec = dict(trained_on or {**self._describe_target(cells), "decimal": cells.mark})
        targets, labelled = self._read_target(cells, spec)
        values = read_columns(cells, spec["columns"]) if trained_on else self.fitter.choose(cells)
        _refuse_sums(file, values, targets, spec)
        samples = self._samples(cells, values, targets, labelled, spec)
        split = self.splitter.split(self, samples, given=["test"] if self.test_path else [])
        train, val, test = (labelled[split[stage]] for stage in ("train", "val", "test"))

        if not trained_on:
            spec["columns"] = self.fitter.fit(values, train)
            spec["input_shape"] = [Features(spec["columns"]).width]
            if self.dialect.header is False:
                spec["width"] = len(file.names)
            if "classes" not in spec:
                spec["target_mean"], spec["target_std"] = features.mean_and_std(targets[train])
        raw = encode(spec["columns"], values)
        (digest := hashlib.sha256(raw.data)).update(targets.data)
        if spec.setdefault("checksum", checksum := digest.hexdigest()[:16]) != checksum:
            split.refuse_unless_recorded(self.path)

        self.train, self.val, self.test = (
            Rows(file, places, raw, targets, spec) if len(places) else None
            for places in (train, val, test)
        )
        if self.test_path:
            self.test = self._read_test(self.test_path, spec, split)
        if "classes" in spec:
            spec |= balance(self, self.train.labels, spec["num_classes"], self.balanced)
        elif self.balanced:
            raise UsageError("data.balanced needs classes, and this is a regression. Leave it out.")
        log_rows(self, spec)
        return spec

    @classmethod
    def preprocessor(cls, spec: Spec) -> nn.Module:
        return Features(spec["columns"])

    @classmethod
    def read_inputs(
        cls,
        path: str,
        spec: Spec,
        missing: Sequence[str | float] = (),
        decimal: Decimal | None = None,
        encoding: str | None = None,
        skip_rows: int | None = None,
        quoted: bool = True,
        header: bool | None = None,
        date_order: DateOrder | None = None,
    ) -> Rows:
        """A table with the training's columns, in any order and beside any others."""
        names = [column["name"] for column in spec["columns"]]
        file = TableFile(path, Dialect(encoding, skip_rows, quoted, header), names)
        cells = _like_training(file, Notation(missing, decimal, date_order), spec)
        raw = encode(spec["columns"], read_columns(cells, spec["columns"], warn=True))
        return Rows(file, np.arange(len(raw)), raw, np.zeros(len(raw)), spec)

    def _describe_target(self, cells: Cells) -> Spec:
        column = cells.file.column(self.target, "data.target")
        wanted = self.task_needs.get("regression") if self.regression is None else self.regression
        if wanted:
            return {"target": cells.file.name(column)}
        are_stated = column in self.fitter.places(cells.file, "categorical")
        classes = find_classes(cells, column, are_stated)
        counts = {"classes": classes, "num_classes": len(classes), "all_labelled": True}
        return {"target": cells.file.name(column), **counts}

    def _read_target(self, cells: Cells, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
        """Each row's target, and the places of the rows that have one."""
        column = cells.file.column(self.target, "data.target")
        targets, where = read_target(cells, column, spec.get("classes")), printable(cells.file.path)
        if (is_missing := np.isnan(targets)).all():
            raise UsageError(f"No row of {where} has a {printable(self.target)}.")
        if rows := [str(row) for row in cells.file.row_numbers[is_missing]]:
            name = printable(self.target)
            log.warning("Left out row %s of %s, with no %s.", list_some(rows), where, name)
        return targets, np.flatnonzero(~is_missing)

    def _read_test(self, path: str, spec: Spec, split: Split) -> Rows:
        file = TableFile(path, self.dialect, [self.target])
        cells = _like_training(file, self.notation, spec)
        totals.refuse_by_name(file)
        targets, labelled = self._read_target(cells, spec)
        values = read_columns(cells, spec["columns"], warn=True)
        _refuse_sums(file, values, targets, spec)
        split.add_given("test", self._samples(cells, values, targets, labelled, spec, True))
        return Rows(file, labelled, encode(spec["columns"], values), targets, spec)

    def _samples(
        self,
        cells: Cells,
        values: Values,
        targets: np.ndarray,
        labelled: np.ndarray,
        spec: Spec,
        is_given: bool = False,
    ) -> Samples:
        """The rows that have a target. A given test file needs no group and no time."""
        classes, times, groups = spec.get("classes", ()), None, None
        if self.time is not None and (not is_given or cells.file.find(str(self.time))):
            times = cells.times(str(self.time), labelled)
        if self.group is not None and (not is_given or cells.file.find(str(self.group))):
            texts = cells.texts(column := cells.file.column(str(self.group), "data.group"))
            groups = Groups(texts.names, texts.codes[labelled])
            is_empty = np.array([not name for name in texts.names])[groups.codes]
            if not is_given and is_empty.any():
                reason = "but data.group needs a group in each row. Fill it in"
                raise cells.refuse(column, labelled[is_empty.argmax()], reason)
        contents = hash_rows(values, len(targets))[labelled]
        if times is not None:  # The same values at another time are another observation.
            contents = hashes.of_fields({"values": contents, "time": hashes.of_numbers(times)})
        targets = targets[labelled].astype(np.int64 if classes else np.float64)
        return Samples(len(labelled), contents, targets, classes, groups, times, source=self.path)


def _like_training(file: TableFile, notation: Notation, spec: Spec) -> Cells:
    """For test rows and new rows."""
    if "width" in spec and file.dialect.header is False and len(file.names) != spec["width"]:
        if len(file.names) != spec["width"] - 1:
            raise UsageError(
                f"{printable(file.path)} has {len(file.names)} columns. Without a header, it needs "
                f"the training file's {spec['width']} in their order, or all but the target."
            )
        file.rename([str(n) for n in range(spec["width"]) if str(n) != spec["target"]])
    categories = [column["name"] for column in spec["columns"] if "categories" in column]
    holds_texts = [place for name in categories for place in file.find(name)]
    return Cells(file, notation, holds_texts, spec["decimal"])


def _refuse_sums(file: TableFile, values: Values, targets: np.ndarray, spec: Spec) -> None:
    numbers = [each for each in values.values() if isinstance(each, np.ndarray)]
    totals.refuse_sums(file, numbers if "classes" in spec else [*numbers, targets])
