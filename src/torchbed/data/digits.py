"""1,797 handwritten digits of 8x8 pixels.

E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten Digits", UCI Machine Learning
Repository, 1998, CC BY 4.0. `digits.csv.gz` is the copy that scikit-learn carries.
"""

from pathlib import Path

import numpy as np
import torch

from torchbed.data.draws import at_random
from torchbed.data.in_memory import InMemoryImages, Labelled


class Digits(InMemoryImages):
    classes = tuple("0123456789")
    white = 16

    def read(self, train: bool) -> Labelled:
        path = Path(__file__).with_name("digits.csv.gz")
        table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.uint8))
        # There is no official test split, so a fixed fifth stands in for one.
        is_test = torch.from_numpy(at_random(len(table), round(len(table) / 5), seed=1797))
        rows = table[~is_test if train else is_test]
        return rows[:, :64].reshape(-1, 1, 8, 8), rows[:, 64].long()
