"""Renders the matplotlib figures that users log."""

import io
from typing import Any


def pixels_of(figure: Any) -> Any:
    """Height x width x RGB in 8 bits. It closes the figure, which pyplot would keep for good."""
    from matplotlib import image, pyplot

    file = io.BytesIO()
    figure.savefig(file, format="png")
    pyplot.close(getattr(figure, "figure", figure))  # seaborn's grids hold one
    file.seek(0)
    return (image.imread(file)[..., :3] * 255).round().astype("uint8")
