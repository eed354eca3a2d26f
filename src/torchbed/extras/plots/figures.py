"""Draws figures in one style, and saves them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchbed.utils.files import replacing

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F3C8D")
GREY = "#B8B8B8"


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """Yields a figure in which users' text stays text, and saves it as a PNG or PDF file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {"font.size": 15, "text.parse_math": False, "axes.formatter.use_mathtext": False}
    style["pdf.fonttype"] = 42  # Publishers refuse the default, Type 3.
    with rc_context(style), warnings.catch_warnings(action="ignore"):  # of glyphs that a font lacks
        figure = Figure(figsize=inches, dpi=125, layout="constrained")
        yield figure
        with replacing(path) as temporary:
            metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
            figure.savefig(temporary, format=path.suffix[1:], metadata=metadata)


def tidy(axes: Any, is_log: bool = False) -> None:
    """`is_log` is for the x axis, whose usual labels would be formulas."""
    from matplotlib import ticker

    if is_log:
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        if high < 20 * low:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
