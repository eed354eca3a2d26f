"""`search.png`: the trials' scores against each parameter."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from torchbed.extras.plots.figures import COLOURS, GREY, drawing, tidy
from torchbed.extras.search.dimension import Dimension
from torchbed.utils.text import printable

PER_ROW = 3


def draw_search(
    trials: Sequence[Any], best: Any, space: Mapping[str, Dimension], metric: str, path: Path
) -> None:
    scored = [each for each in trials if each.value is not None and math.isfinite(each.value)]
    finished = [trial for trial in scored if trial.state == TrialState.COMPLETE]
    pruned = [trial for trial in scored if trial.state == TrialState.PRUNED]
    kinds: list[tuple[list[Any], dict[str, Any]]] = [
        (pruned, {"label": "pruned, at its last score", "marker": "x", "color": GREY, "s": 50}),
        (finished, {"label": "finished", "color": COLOURS[0], "alpha": 0.7, "s": 60, "lw": 0}),
        ([best], {"label": f"best: #{best.number}", "marker": "*", "color": COLOURS[1], "s": 320}),
    ]
    columns, rows = min(len(space), PER_ROW), math.ceil(len(space) / PER_ROW)
    with drawing(path, (max(5 * columns, 9), 4.5 * rows + 0.7)) as figure:
        panels = figure.subplots(rows, columns, squeeze=False, sharey=True)
        for axes, (key, dimension) in zip(panels.flat, space.items(), strict=False):
            for group, style in kinds:
                if group := [trial for trial in group if key in trial.params]:
                    places = [_place(trial.params[key], dimension) for trial in group]
                    axes.scatter(places, [trial.value for trial in group], **style)
            _label(axes, key, dimension)
        for axes in panels.flat[len(space) :]:
            axes.remove()
        for axes in panels[:, 0]:
            axes.set_ylabel(printable(metric))
        handles = panels[0, 0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False, fontsize=13)


def _place(value: Any, dimension: Dimension) -> float:
    return list(dimension.texts).index(value) if dimension.texts else value


def _label(axes: Any, key: str, dimension: Dimension) -> None:
    if texts := [printable(text)[:20] for text in dimension.texts.values()]:
        is_crowded = sum(map(len, texts)) > 30
        slant = {"rotation": 30, "ha": "right"} if is_crowded else {}
        axes.set_xticks(range(len(texts)), texts, **slant)
        axes.set_xlim(-0.5, len(texts) - 0.5)
    tidy(axes, is_log=not texts and dimension.distribution.log)
    axes.set_xlabel(printable(key))
