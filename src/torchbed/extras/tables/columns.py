"""Which columns become features, and their values in the training's file or another."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchbed.data import hashes
from torchbed.engine import UsageError
from torchbed.extras.tables import features, kinds
from torchbed.extras.tables.cells import Cells, Dates, Texts, for_each
from torchbed.extras.tables.features import Column
from torchbed.extras.tables.file import TableFile
from torchbed.extras.tables.summary import log_columns
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 2**13  # So many fit into the processor's cache.

Name = str | int  # Hydra makes a number of a name like 2024
Values = dict[str, np.ndarray | Dates | Texts]  # all rows of some columns, by their names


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

    def choose(self, cells: Cells) -> Values:
        """The columns that become features."""
        self.report: dict[str, Any] = {}
        for place, taken in self._take(cells).items():
            name = cells.file.name(place)
            if not isinstance(taken, kinds.LeftOut) and len(cells.file.find(name)) > 1:
                raise UsageError(
                    printable(f"{cells.file.path} has two columns {name}. Rename one.")
                )
            self.report[name] = taken
        chosen = {name: x for name, x in self.report.items() if not isinstance(x, kinds.LeftOut)}
        if not chosen:
            log_columns(self.report)
            raise UsageError(
                f"{printable(cells.file.path)} has no column left to predict from. Name one in "
                "data.numeric or data.categorical."
            )
        return chosen

    def fit(self, chosen: Values, train: np.ndarray) -> list[Column]:
        """Fits the chosen columns to the training rows."""

        def fit_one(name: str) -> Column:
            values = chosen[name]
            if isinstance(values, Texts):
                training = values._replace(codes=values.codes[train])
                return features.fit_categories(name, training, self.max_categories)
            if isinstance(values, Dates):
                return features.fit_dates(name, values._replace(seconds=values.seconds[train]))
            return features.fit_numbers(name, values[train])

        columns = for_each(fit_one, chosen)
        log_columns(self.report | {x["name"]: (x, chosen[x["name"]]) for x in columns})
        return columns

    def _take(self, cells: Cells) -> dict[int, Any]:
        """Each column but the target: its numbers, `Dates` or `Texts`, or why it is `LeftOut`."""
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
                    taken[place] = cells.numbers(place)
                case "categorical":
                    taken[place] = cells.texts(place)
                case key:
                    taken[place] = kinds.LeftOut(f"named in data.{key}", is_guess=False)
        return taken


def read_columns(cells: Cells, columns: list[Column], warn: bool = False) -> Values:
    """For columns that were fitted before."""
    if lacking := [column["name"] for column in columns if not cells.file.find(column["name"])]:
        raise UsageError(
            printable(
                f"{cells.file.path} lacks the training's column {list_some(lacking, 6)}. Add it, "
                f"or correct the header: {list_some(cells.file.names, 6)}. If that is not the "
                "header, set data.skip_rows."
            )
        )
    values: Values = {}
    for column in columns:
        name, place = column["name"], cells.file.column(column["name"], "column")
        if "categories" in column:
            values[name] = texts = cells.texts(place)
            unknown = [x or "(empty)" for x in texts.names if x not in column["categories"]]
            if warn and unknown:
                found = printable(f"{name} has {list_some(unknown)}")
                log.warning("%s, which the training didn't see: taken as no category.", found)
        elif "cycles" in column:
            values[name] = cells.dates(place, usual_order=column["date_order"])
        else:
            values[name] = cells.numbers(place)
    return values


def encode(columns: list[Column], values: Values) -> np.ndarray:
    """All rows as `Features` takes them."""
    arrays = [
        features.codes_in(column["categories"], x) if isinstance(x, Texts) else _numbers(x)
        for column, x in zip(columns, values.values(), strict=True)
    ]
    return np.stack(arrays, axis=1, dtype=np.float64)


def hash_rows(values: Values, size: int) -> np.ndarray:
    """Rows are copies if they agree in all of these columns."""
    known = {name: hashes.of_texts(x.names) for name, x in values.items() if isinstance(x, Texts)}

    def hash_cells(name: str, rows: slice) -> np.ndarray:
        if isinstance(x := values[name], Texts):
            return known[name][x.codes[rows]]
        return hashes.of_numbers(_numbers(x)[rows])

    slices = (slice(start, start + ROWS_AT_ONCE) for start in range(0, size, ROWS_AT_ONCE))
    blocks = ({name: hash_cells(name, rows) for name in values} for rows in slices)
    return np.concatenate([hashes.of_fields(block) for block in blocks])


def _numbers(values: np.ndarray | Dates) -> np.ndarray:
    return values.seconds if isinstance(values, Dates) else values
