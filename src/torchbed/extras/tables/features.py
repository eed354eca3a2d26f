"""From columns to a network's input. What is fitted here travels in the spec's `columns`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbed.extras.tables.cells import YEAR, Dates, Texts

# Each has a `name`, and either `categories`, or `fill`, `mean`, `std` and `flagged`. A date is a
# number that also has `first`, `last`, `cycles` and `date_order`.
Column = dict[str, Any]

UNKNOWN = -1  # the code of a category that has no feature
CYCLES = {"year": YEAR, "week": 7 * 86400, "day": 86400}  # in seconds


def fit_numbers(name: str, values: np.ndarray) -> Column:
    """A missing number becomes the median. If there are some, a further feature flags them."""
    flagged = bool((is_missing := np.isnan(values)).any())
    known = values[~is_missing] if flagged else values
    fill = float(np.median(known)) if len(known) else 0.0
    mean, std = mean_and_std(np.where(is_missing, fill, values) if flagged else values)
    return {"name": name, "fill": fill, "mean": mean, "std": std, "flagged": flagged}


def fit_dates(name: str, dates: Dates) -> Column:
    """A cycle is kept if the dates span most of it, and two lie under half a cycle apart."""
    column, known = fit_numbers(name, dates.seconds), dates.seconds[~np.isnan(dates.seconds)]
    known = np.unique(known) if len(known) else np.zeros(1)
    span, gap = known[-1] - known[0], np.diff(known).min(initial=np.inf)
    cycles = [cycle for cycle, length in CYCLES.items() if 2 * gap < length <= 1.1 * span]
    limits = {"first": float(known[0]), "last": float(known[-1])}
    return column | limits | {"cycles": cycles, "date_order": dates.order}


def mean_and_std(values: np.ndarray) -> tuple[float, float]:
    """The std of a constant is 1, and not its rounding error."""
    return float(values.mean()), float(values.std()) if np.ptp(values) else 1.0


def fit_categories(name: str, texts: Texts, most: int) -> Column:
    """The `most` frequent get a feature each. A missing value is a category too."""
    by_count = sorted(zip(-texts.counts, texts.names, strict=True))[:most]
    return {"name": name, "categories": sorted(text for count, text in by_count if count)}


def codes_in(categories: list[str], texts: Texts) -> np.ndarray:
    places = {text: place for place, text in enumerate(categories)}
    return np.array([places.get(text, UNKNOWN) for text in texts.names])[texts.codes]


class Features(nn.Module):
    """Takes one number per column: a date's Unix time, a category's index, or NaN for none."""

    def __init__(self, columns: list[Column]) -> None:
        super().__init__()
        self.input_shape = [len(columns)]
        rows = []  # for each feature: its column, its kind, the fill or the code, mean and std
        for index, column in enumerate(columns):
            if "categories" in column:
                rows += [(index, "category", n, 0, 1) for n in range(len(column["categories"]))]
            else:
                rows.append((index, "number", column["fill"], column["mean"], column["std"]))
                rows += [(index, "flag", 0, 0, 1)] * column["flagged"]
        sources, kinds, *numbers = zip(*rows, strict=True)
        self.sources = nn.Buffer(torch.tensor(sources))
        self.is_number = nn.Buffer(torch.tensor([kind == "number" for kind in kinds]))
        self.is_flag = nn.Buffer(torch.tensor([kind == "flag" for kind in kinds]))
        self.value, self.mean, self.std = map(_exact, numbers)
        self.first = _exact([columns[index].get("first", -np.inf) for index in sources])
        self.last = _exact([columns[index].get("last", np.inf) for index in sources])

        cycles = [
            (n, name) for n, column in enumerate(columns) for name in column.get("cycles", ())
        ]
        self.cycle_sources = nn.Buffer(torch.tensor([n for n, _ in cycles], dtype=torch.long))
        self.cycle_lengths = _exact([CYCLES[name] for _, name in cycles])
        self.width = len(rows) + 2 * len(cycles)

    def forward(self, rows: Tensor) -> Tensor:
        cells = rows.double().index_select(1, self.sources)
        is_missing = cells.isnan()
        # A network can't follow a trend beyond its training, so a later date counts as the last.
        filled = torch.where(is_missing, self.value, cells).clamp(self.first, self.last)
        marks = torch.where(self.is_flag, is_missing.float(), (cells == self.value).float())
        features = torch.where(self.is_number, ((filled - self.mean) / self.std).float(), marks)
        if not len(self.cycle_sources):
            return features
        turns = rows.double().index_select(1, self.cycle_sources) / self.cycle_lengths
        angles = 2 * torch.pi * (turns - turns.floor()).float()
        return torch.cat([features, torch.cat([angles.sin(), angles.cos()], 1).nan_to_num()], 1)


def _exact(numbers: Any) -> Tensor:
    """In 64 bits, or a large mean would swallow the differences."""
    return nn.Buffer(torch.tensor(numbers, dtype=torch.float64))
