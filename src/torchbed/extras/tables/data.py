"""The data class: reads the file, splits its rows, and fits the features to the training rows."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import nn

from torchbed.data.balance import balance
from torchbed.data.folds import Fold, Folds, count_folds
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.extras.tables import features, totals
from torchbed.extras.tables.cells import Cells, Decimal, Texts
from torchbed.extras.tables.columns import ColumnFitter, Name, read_columns
from torchbed.extras.tables.features import Features
from torchbed.extras.tables.file import Dialect, TableFile
from torchbed.extras.tables.rows import Rows
from torchbed.extras.tables.splitter import Splitter
from torchbed.extras.tables.summary import log_rows
from torchbed.extras.tables.target import find_classes, read_target
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

MAKES_FEATURES = Fixed("the weights and the scores rest on it")
Names = Annotated[Sequence[Name], MAKES_FEATURES]


class Reading(NamedTuple):
    missing: Sequence[str | float]
    decimal: Decimal | None
    dialect: Dialect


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
    ) -> None:
        super().__init__(batch_size=batch_size, drop_last=drop_last)
        self.path, self.test_path, self.target = path, test_path, str(target)
        self.regression, self.balanced = regression, bool(balanced)
        stated = {"ignore": ignore, "categorical": categorical, "numeric": numeric}
        self.group, self.fitter = group, ColumnFitter(self.target, group, stated, max_categories)
        fractions = 0 if test_path else test_fraction, val_fraction
        self.splitter = Splitter(*fractions, split_seed, count_folds(folds, fold), fold or 0)
        self.reading = Reading(missing, decimal, Dialect(encoding, skip_rows, quoted))

    def setup(self, trained_on: Spec | None) -> Spec:
        file = TableFile(self.path, self.reading.dialect, [self.target])
        holds_texts = self.fitter.places(file, "ignore") + self.fitter.places(file, "categorical")
        cells = Cells(file, self.reading.decimal, self.reading.missing, holds_texts)
        totals.refuse_by_name(cells)
        spec: Spec = dict(trained_on or {**self._describe_target(cells), "decimal": cells.mark})
        targets, labelled = self._read_target(cells, spec)
        labels = torch.from_numpy(targets) if "classes" in spec else None
        train, val, test = self.splitter.split(labelled, labels, self._groups(cells, labelled))

        if trained_on:
            raw = read_columns(cells, spec["columns"])
        else:
            spec["columns"], raw = self.fitter.fit(cells, train)
            spec["input_shape"] = [Features(spec["columns"]).width]
            if "classes" not in spec:
                spec["target_mean"], spec["target_std"] = features.mean_and_std(targets[train])
        totals.refuse_sums(cells, spec, raw, targets)
        checksum = hashlib.sha256(raw.tobytes() + targets.tobytes()).hexdigest()[:16]
        if spec.setdefault("checksum", checksum) != checksum:
            log.warning(
                "%s has other rows than the run had, so rows that it trained on may be scored.",
                printable(self.path),
            )

        self.train, self.val, self.test = (
            Rows(cells, places, raw, targets, spec) if len(places) else None
            for places in (train, val, test)
        )
        if self.test_path:
            self.test = self._read_test(self.test_path, spec, cells)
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
    ) -> Rows:
        """A table with the training's columns, in any order and beside any others."""
        names = [column["name"] for column in spec["columns"]]
        reading = Reading(missing, decimal, Dialect(encoding, skip_rows, quoted))
        cells = _open_like_training(path, names, spec, reading)
        raw = read_columns(cells, spec["columns"], warn=True)
        return Rows(cells, np.arange(len(raw)), raw, np.zeros(len(raw)), spec)

    def _describe_target(self, cells: Cells) -> Spec:
        column = cells.file.column(self.target, "data.target")
        wanted = self.task_needs.get("regression") if self.regression is None else self.regression
        if wanted:
            return {"target": cells.name(column)}
        are_stated = column in self.fitter.places(cells.file, "categorical")
        classes = find_classes(cells, column, are_stated)
        counts = {"classes": classes, "num_classes": len(classes), "all_labelled": True}
        return {"target": cells.name(column), **counts}

    def _read_target(self, cells: Cells, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
        """Each row's target, and the places of the rows that have one."""
        column = cells.file.column(self.target, "data.target")
        targets, where = read_target(cells, column, spec.get("classes")), printable(cells.file.path)
        if (is_missing := np.isnan(targets)).all():
            raise UsageError(f"No row of {where} has a {printable(self.target)}.")
        if rows := [str(row) for row in cells.rows[is_missing]]:
            name = printable(self.target)
            log.warning("Left out row %s of %s, with no %s.", list_some(rows), where, name)
        return targets, np.flatnonzero(~is_missing)

    def _read_test(self, path: str, spec: Spec, training: Cells) -> Rows:
        cells = _open_like_training(path, [self.target], spec, self.reading)
        if self.group is not None and cells.file.has(str(self.group)):
            own, others = (set(self._group_names(each).names) for each in (cells, training))
            if shared := sorted(own & others - {""}):
                found = printable(f"{self.group} {list_some(shared)}")
                log.warning("Both files have %s, so the test's scores may be too good.", found)
        totals.refuse_by_name(cells)
        targets, labelled = self._read_target(cells, spec)
        raw = read_columns(cells, spec["columns"], warn=True)
        totals.refuse_sums(cells, spec, raw, targets)
        return Rows(cells, labelled, raw, targets, spec)

    def _group_names(self, cells: Cells) -> Texts:
        return cells.texts(cells.file.column(str(self.group), "data.group"))

    def _groups(self, cells: Cells, labelled: np.ndarray) -> torch.Tensor | None:
        if self.group is None:
            return None
        texts = self._group_names(cells)
        is_empty = np.array([not name for name in texts.names])[texts.codes]
        if rows := [str(row) for row in cells.rows[labelled][is_empty[labelled]]]:
            raise UsageError(
                printable(f"data.group={self.group} is empty in row {list_some(rows)}. Fill it in.")
            )
        return torch.from_numpy(texts.codes)


def _open_like_training(path: str, names: list[str], spec: Spec, reading: Reading) -> Cells:
    """For test rows and new rows."""
    file = TableFile(path, reading.dialect, names)
    categories = [column["name"] for column in spec["columns"] if "categories" in column]
    holds_texts = [place for name in categories for place in file.find(name)]
    return Cells(file, reading.decimal, reading.missing, holds_texts, spec["decimal"])
