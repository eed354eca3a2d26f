"""The test's confusion matrix, as a picture and as a table."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from torch import Tensor
from torchmetrics import Metric

from torchbed.engine import Callback, Context, UsageError
from torchbed.utils.files import replacing, write_text
from torchbed.utils.text import format_csv, printable

log = logging.getLogger(__name__)

MOST_WITH_COUNTS = 25  # classes; beyond, the cells are too small for their numbers
MOST_WITH_NAMES = 200
LONGEST_NAME = 24


class ConfusionMatrix(Callback):
    """Writes `confusion_matrix.png` and `.csv`, from the `preds` and `target` of the test's steps.

    It counts as one of the task's metrics, and so sees the very predictions that are scored.
    """

    def on_setup(self, context: Context) -> None:
        spec = context.task.spec
        if not (count := spec.get("num_classes")):
            raise UsageError("callbacks.confusion_matrix needs num_classes in the data's spec.")
        if context.data.test is None:
            log.warning("The data has no test split, so there will be no confusion matrix.")
        self._names = [str(name) for name in spec.get("classes") or range(count)]
        self._matrices: list[np.ndarray] = []
        # A function, which the trainer's copy of the metric shares with this one.
        counts = _Counts(count, lambda matrix: self._matrices.append(matrix))
        context.task.metrics = {**context.task.metrics, "confusion_matrix": counts}

    def on_evaluate(self, context: Context) -> None:
        matrices, self._matrices = self._matrices, []
        if context.stage != "test" or not context.is_main:
            return
        test = context.data.test
        endings = [f"_{name}" for name in test] if isinstance(test, Mapping) else [""]
        for ending, matrix in zip(endings, matrices[-len(endings) :], strict=True):
            name, figure = f"confusion_matrix{ending}", draw(matrix, self._names)
            if context.folder:
                path = context.folder / name.replace("/", "_")
                write_text(path.with_name(f"{path.name}.csv"), as_table(matrix, self._names))
                with replacing(path.with_name(f"{path.name}.png")) as picture:
                    figure.savefig(picture, format="png")
                log.info("Wrote %s.png and .csv", printable(path))
            context.log(name, figure)


class _Counts(Metric):
    """Hands its matrix over, and adds no score."""

    counts: Tensor

    def __init__(self, size: int, hand_over: Callable[[np.ndarray], None]) -> None:
        super().__init__()
        self.size, self.hand_over = size, hand_over
        self.add_state("counts", torch.zeros(size, size, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        predicted = preds.argmax(1) if preds.ndim > target.ndim else preds
        known = target >= 0
        if predicted.is_floating_point() or (predicted >= self.size).any():
            raise UsageError(
                f"callbacks.confusion_matrix needs `preds` with a score for each of {self.size} "
                "classes, or with the classes' indices."
            )
        cells = target[known].long(), predicted[known].long()
        self.counts.index_put_(cells, self.counts.new_ones(()), accumulate=True)

    def compute(self) -> dict[str, float]:
        self.hand_over(self.counts.cpu().numpy())
        return {}


def precision_and_recall(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NaN for a class that was never predicted, or has no sample."""
    with np.errstate(invalid="ignore"):
        return matrix.diagonal() / matrix.sum(0), matrix.diagonal() / matrix.sum(1)


def as_table(matrix: np.ndarray, names: list[str]) -> str:
    rows: list[list[Any]] = [["true \\ predicted", *names, "samples", "precision", "recall"]]
    for name, counts, *scores in zip(names, matrix, *precision_and_recall(matrix), strict=True):
        rows.append([name, *counts, counts.sum(), *("" if math.isnan(x) else x for x in scores)])
    return format_csv(rows)


def draw(matrix: np.ndarray, names: list[str]) -> Figure:
    size = len(names)
    cell = 0.5 if size <= 12 else 0.36 if size <= MOST_WITH_COUNTS else 0.13  # inches
    side, font = max(3, cell * min(size, MOST_WITH_NAMES)), 9 if size <= MOST_WITH_COUNTS else 7
    figure = Figure((side + 4, side + 2), dpi=120, layout="compressed")
    axes = figure.add_subplot()
    shares = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    # By the square root, or the rare mistakes among many classes wouldn't show.
    norm = PowerNorm(0.5, 0, 1)
    image = axes.imshow(shares, cmap="Blues", norm=norm, interpolation="nearest")
    figure.colorbar(image, ax=axes, label="share of the true class", location="top", shrink=0.5)
    accuracy = matrix.trace() / max(matrix.sum(), 1)
    axes.set(xlabel=f"predicted class (accuracy {accuracy:.1%})", ylabel="true class")
    if size <= MOST_WITH_NAMES:
        _label(axes, matrix, names, font)
    if size <= MOST_WITH_COUNTS:
        for row, column in zip(*matrix.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.35 else "black"
            count = str(matrix[row, column])
            axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=font)
    return figure


def _label(axes: Any, matrix: np.ndarray, names: list[str], font: int) -> None:
    places, style = range(len(names)), {"fontsize": font, "parse_math": False}
    half = LONGEST_NAME // 2
    short = [
        x if len(x) <= LONGEST_NAME else f"{x[:half]}…{x[-half:]}" for x in map(printable, names)
    ]
    axes.set_xticks(places, short, rotation=90, **style)
    axes.set_yticks(places, short, **style)
    scores = [
        " / ".join("-" if math.isnan(x) else f"{x:.2f}" for x in pair)
        for pair in zip(*precision_and_recall(matrix), strict=True)
    ]
    right = axes.secondary_yaxis("right")
    right.set_yticks(places, scores, **style)
    right.set_ylabel("precision / recall")
