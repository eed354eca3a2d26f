"""A PyTorch research template. The trainer is `torchbed.engine`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchbed.app.loading import load
    from torchbed.utils.runs import Run

__all__ = ["Run", "load"]

_MODULES = {"Run": "torchbed.utils.runs", "load": "torchbed.app.loading"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and `Run` stay free of torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
