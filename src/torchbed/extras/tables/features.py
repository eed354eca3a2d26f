"""From columns to a network's input. What is fitted here travels in the spec's `columns`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchbed.extras.tables.cells import Texts

Column = dict[str, Any]  # `name`, and either `categories` or `fill`, `mean`, `std` and `flagged`

UNKNOWN = -1  # the code of a category that has no feature


def fit_numbers(name: str, values: np.ndarray) -> Column:
    """A missing number becomes the median. If there are some, a further feature flags them."""
    is_missing = np.isnan(values)
    fill = 0.0 if is_missing.all() else float(np.median(values[~is_missing]))
    mean, std = mean_and_std(np.where(is_missing, fill, values))
    return {"name": name, "fill": fill, "mean": mean, "std": std, "flagged": bool(is_missing.any())}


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
    """Takes one number per column: NaN for a missing one, and for a category its place."""

    def __init__(self, columns: list[Column]) -> None:
        super().__init__()
        self.input_shape = [len(columns)]
        rows = []  # for each feature: its column, its kind, the fill or the code, mean and std
        for place, column in enumerate(columns):
            if "categories" in column:
                rows += [(place, "category", n, 0, 1) for n in range(len(column["categories"]))]
            else:
                rows.append((place, "number", column["fill"], column["mean"], column["std"]))
                rows += [(place, "flag", 0, 0, 1)] * column["flagged"]
        self.width = len(rows)
        sources, kinds, *numbers = zip(*rows, strict=True)
        self.sources = nn.Buffer(torch.tensor(sources))
        self.is_number = nn.Buffer(torch.tensor([kind == "number" for kind in kinds]))
        self.is_flag = nn.Buffer(torch.tensor([kind == "flag" for kind in kinds]))
        # In 64 bits, or a large mean would swallow the differences.
        self.value, self.mean, self.std = (
            nn.Buffer(torch.tensor(each, dtype=torch.float64)) for each in numbers
        )

    def forward(self, rows: Tensor) -> Tensor:
        cells = rows.double().index_select(1, self.sources)
        is_missing = cells.isnan()
        scaled = (torch.where(is_missing, self.value, cells) - self.mean) / self.std
        marks = torch.where(self.is_flag, is_missing.float(), (cells == self.value).float())
        return torch.where(self.is_number, scaled.float(), marks)
