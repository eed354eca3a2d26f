"""Some rows of a table as a split."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbed.engine import BatchedDataset, Spec
from torchbed.extras.tables.features import Features
from torchbed.extras.tables.file import TableFile

ROUNDING = 1e-4  # what 32 bits may cost a target, as a share of its std


class Rows(BatchedDataset):
    """A batch is the features, and the targets: places of classes, or numbers in their units."""

    def __init__(
        self, file: TableFile, places: np.ndarray, raw: np.ndarray, targets: np.ndarray, spec: Spec
    ) -> None:
        self.file, self.places = file, places
        self.raw = torch.from_numpy(raw).index_select(0, torch.from_numpy(places))
        self.labels = torch.from_numpy(targets[places])
        self.features = Features(spec["columns"])
        if "classes" in spec:
            self.labels = self.labels.long()
        elif abs(spec["target_mean"]) * 2**-24 < ROUNDING * spec["target_std"]:
            self.labels = self.labels.float()

    def __len__(self) -> int:
        return len(self.raw)

    def move_to(self, device: torch.device) -> bool:
        if device.type == "mps":  # it has no 64-bit numbers
            return False
        self.raw, self.labels = self.raw.to(device), self.labels.to(device)
        self.features.to(device)
        return True

    def load_batch(self, indices: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
        return self.features(self.raw.index_select(0, indices)), self.labels[indices]

    def source_columns(self) -> dict[str, Any]:
        """The rows as the file has them, to which `mode=predict` adds its columns."""
        columns = {}
        for column, header in enumerate(self.file.names):
            texts, name = self.file.texts(column)[self.places], self.file.name(column)
            if header or any(texts):
                columns[f"{name} ({column + 1})" if name in columns else name] = texts
        return columns
