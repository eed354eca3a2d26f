"""Which columns become features, and their values in the training's file or another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchbed.engine import UsageError
from torchbed.extras.tables import features, kinds
from torchbed.extras.tables.cells import Cells, Texts
from torchbed.extras.tables.features import Column
from torchbed.extras.tables.file import TableFile
from torchbed.extras.tables.summary import log_columns
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

Name = str | int  # Hydra makes a number of a name like 2024


@dataclass
class ColumnFitter:
    target: str
    group: Name | None
    stated: Mapping[str, Sequence[Name]]  # the names under ignore, categorical and numeric
    max_categories: int

    def places(self, file: TableFile, key: str) -> list[int]:
        names = [str(name) for name in self.stated[key]]
        if key == "ignore":  # these may hold anything, and share their name
            return [n for x in names for n in file.find(x) or [file.column(x, "data.ignore")]]
        return [file.column(name, f"data.{key}") for name in names]

    def fit(self, cells: Cells, train: np.ndarray) -> tuple[list[Column], np.ndarray]:
        """What is fitted to the training rows, and all rows as `Features` takes them."""
        columns, raw = [], []
        report: dict[str, Any] = {}
        for place, taken in self._take(cells).items():
            name = cells.name(place)
            if isinstance(taken, kinds.LeftOut):
                report[name] = taken
                continue
            if len(cells.file.find(name)) > 1:
                raise UsageError(
                    printable(f"{cells.file.path} has two columns {name}. Rename one.")
                )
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
                f"{printable(cells.file.path)} has no column left to predict from. Name one in "
                "data.numeric or data.categorical."
            )
        return columns, np.stack(raw, axis=1, dtype=np.float64)

    def _take(self, cells: Cells) -> dict[int, Any]:
        """Each column but the target: its numbers, its `Texts`, or why it is `LeftOut`."""
        stated = {place: key for key in self.stated for place in self.places(cells.file, key)}
        if len(stated) < sum(len(set(self.places(cells.file, key))) for key in self.stated):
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


def read_columns(cells: Cells, columns: list[Column], warn: bool = False) -> np.ndarray:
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
