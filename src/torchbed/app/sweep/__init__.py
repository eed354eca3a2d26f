"""Many jobs: a grid or a search."""

from torchbed.app.sweep.folders import folder_name

__all__ = ["folder_name"]
