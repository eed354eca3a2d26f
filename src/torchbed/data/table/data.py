"""The data class: reads the file, splits its rows, and fits the features to the training rows."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import nn

from torchbed.data.balance import balance
from torchbed.data.folds import Fold, Folds, count_folds
from torchbed.data.table import features, kinds, totals
from torchbed.data.table.cells import Cells, Decimal, Texts
from torchbed.data.table.features import Column, Features
from torchbed.data.table.rows import Rows
from torchbed.data.table.splitter import Splitter
from torchbed.data.table.summary import log_columns, log_rows
from torchbed.data.table.target import find_classes, read_target
from torchbed.data.table_file import Dialect, TableFile
from torchbed.engine import Data, Fixed, Role, Spec, UsageError
from torchbed.utils.hints import Count, Fraction, Positive
from torchbed.utils.roles import PLACES_SAMPLES
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

MAKES_FEATURES = Fixed("the weights and the scores rest on it")
Name = str | int  # Hydra makes a number of a name like 2024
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
    ) -> None:
        super().__init__(batch_size=batch_size, drop_last=drop_last)
        self.path, self.test_path, self.target = path, test_path, str(target)
        self.regression, self.balanced = regression, bool(balanced)
        self.stated = {"ignore": ignore, "categorical": categorical, "numeric": numeric}
        self.group, self.max_categories = group, max_categories
        fractions = 0 if test_path else test_fraction, val_fraction
        self.splitter = Splitter(*fractions, split_seed, count_folds(folds, fold), fold or 0)
        self.reading: Any = missing, decimal, Dialect(encoding, skip_rows, quoted)

    def setup(self, trained_on: Spec | None) -> Spec:
        cells = _open(self.path, [self.target], *self.reading)
        totals.refuse_by_name(cells)
        cells.holds_texts = [*self._places(cells, "ignore"), *self._places(cells, "categorical")]
        spec: Spec = dict(trained_on or {**self._describe_target(cells), "decimal": cells.mark})
        targets, labelled = self._read_target(cells, spec)
        labels = torch.from_numpy(targets) if "classes" in spec else None
        train, val, test = self.splitter.split(labelled, labels, self._groups(cells, labelled))

        if trained_on:
            raw = _read_columns(cells, spec["columns"])
        else:
            spec["columns"], raw = self._fit_columns(cells, train)
            spec["input_shape"] = [Features(spec["columns"]).width]
            if "classes" not in spec:
                spec["target_mean"], spec["target_std"] = features.mean_and_std(targets[train])
        _refuse_sums(cells, spec, raw, targets)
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
        cells = _open(path, names, missing, decimal, Dialect(encoding, skip_rows, quoted))
        _expect(cells, spec)
        raw = _read_columns(cells, spec["columns"], warn=True)
        return Rows(cells, np.arange(len(raw)), raw, np.zeros(len(raw)), spec)

    def _describe_target(self, cells: Cells) -> Spec:
        column = cells.file.column(self.target, "data.target")
        wanted = self.task_needs.get("regression") if self.regression is None else self.regression
        if wanted:
            return {"target": cells.name(column)}
        classes = find_classes(cells, column, column in self._places(cells, "categorical"))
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
        cells = _open(path, [self.target], *self.reading)
        _expect(cells, spec)
        if self.group is not None and cells.file.has(str(self.group)):
            own, others = (set(self._group_names(each).names) for each in (cells, training))
            if shared := sorted(own & others - {""}):
                found = printable(f"{self.group} {list_some(shared)}")
                log.warning("Both files have %s, so the test's scores may be too good.", found)
        totals.refuse_by_name(cells)
        targets, labelled = self._read_target(cells, spec)
        raw = _read_columns(cells, spec["columns"], warn=True)
        _refuse_sums(cells, spec, raw, targets)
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

    def _places(self, cells: Cells, key: str) -> list[int]:
        file, names = cells.file, [str(name) for name in self.stated[key]]
        if key == "ignore":  # these may hold anything, and share their name
            return [n for x in names for n in file.find(x) or [file.column(x, "data.ignore")]]
        return [file.column(name, f"data.{key}") for name in names]

    def _fit_columns(self, cells: Cells, train: np.ndarray) -> tuple[list[Column], np.ndarray]:
        """What is fitted to the training rows, and all rows as `Features` takes them."""
        columns, raw = [], []
        report: dict[str, Any] = {}
        for place, taken in self._take_columns(cells).items():
            name = cells.name(place)
            if isinstance(taken, kinds.LeftOut):
                report[name] = taken
                continue
            if len(cells.file.find(name)) > 1:
                raise UsageError(printable(f"{self.path} has two columns {name}. Rename one."))
            if isinstance(taken, Texts):
                training = taken._replace(codes=taken.codes[train])
                columns.append(features.fit_categories(name, training, self.max_categories))
                raw.append(features.codes_in(columns[-1]["categories"], taken))
            else:
                columns.append(features.fit_numbers(name, taken[train]))
                raw.append(taken)
            report[name] = columns[-1], raw[-1]
        log_columns(report)
        if not columns:
            raise UsageError(
                f"{printable(self.path)} has no column left to predict from. Name one in "
                "data.numeric or data.categorical."
            )
        return columns, np.stack(raw, axis=1, dtype=np.float64)

    def _take_columns(self, cells: Cells) -> dict[int, Any]:
        """Each column but the target: its numbers, its `Texts`, or why it is `LeftOut`."""
        stated = {place: key for key in self.stated for place in self._places(cells, key)}
        if len(stated) < sum(len(set(self._places(cells, key))) for key in self.stated):
            raise UsageError("Name a column in only one of data.ignore, categorical and numeric.")
        if self.group is not None:
            stated.setdefault(cells.file.column(str(self.group), "data.group"), "group")
        target = cells.file.column(self.target, "data.target")
        taken: dict[int, Any] = {}
        for place in [n for n in range(len(cells.file.names)) if n != target]:
            match stated.get(place):
                case None:
                    taken[place] = kinds.take(cells, place)
                case "numeric":
                    taken[place] = cells.numbers(place, "")
                case "categorical":
                    taken[place] = cells.texts(place)
                case key:
                    taken[place] = kinds.LeftOut(f"named in data.{key}", is_guess=False)
        return taken


def _open(
    path: str, names: list[str], missing: Sequence[Any], decimal: Decimal | None, dialect: Dialect
) -> Cells:
    return Cells(TableFile(path, dialect, names), decimal, [str(text) for text in missing])


def _expect(cells: Cells, spec: Spec) -> None:
    """Tells another file what the training's was like."""
    names = [column["name"] for column in spec["columns"] if "categories" in column]
    cells.holds_texts = [place for name in names for place in cells.file.find(name)]
    cells.usual_mark = spec["decimal"]


def _read_columns(cells: Cells, columns: list[Column], warn: bool = False) -> np.ndarray:
    """All rows as `Features` takes them, for columns that were fitted before."""
    if lacking := [column["name"] for column in columns if not cells.file.has(column["name"])]:
        raise UsageError(
            printable(
                f"{cells.file.path} lacks the training's column {list_some(lacking, 6)}. Add it, "
                f"or correct the header: {list_some(cells.file.names, 6)}. If that is not the "
                "header, set data.skip_rows."
            )
        )
    raw = []
    for column in columns:
        place = cells.file.column(column["name"], "column")
        if "categories" not in column:
            raw.append(cells.numbers(place, ""))
            continue
        texts = cells.texts(place)
        raw.append(features.codes_in(column["categories"], texts))
        unknown = [name or "(empty)" for name in texts.names if name not in column["categories"]]
        if warn and unknown:
            found = printable(f"{column['name']} has {list_some(unknown)}")
            log.warning("%s, which the training didn't learn: taken as none of its kinds.", found)
    return np.stack(raw, axis=1, dtype=np.float64)


def _refuse_sums(cells: Cells, spec: Spec, raw: np.ndarray, targets: np.ndarray) -> None:
    numbers = raw[:, ["categories" not in column for column in spec["columns"]]]
    totals.refuse_sums(cells, numbers if "classes" in spec else np.column_stack([numbers, targets]))
