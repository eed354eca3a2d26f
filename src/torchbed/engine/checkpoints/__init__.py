"""Checkpoints: collecting a run's state, and writing, naming and reading it."""

from torchbed.engine.checkpoints.files import Checkpoint, fetch, read, read_trained
from torchbed.engine.checkpoints.matching import load_matching_weights
from torchbed.engine.checkpoints.names import add_name, find_parent, remove
from torchbed.engine.checkpoints.weights import (
    load_trained,
    load_weights,
    overlay_weights,
    weights_swapped,
)
from torchbed.utils.runs import checkpoint_path

__all__ = [
    "Checkpoint",
    "add_name",
    "checkpoint_path",
    "fetch",
    "find_parent",
    "load_matching_weights",
    "load_trained",
    "load_weights",
    "overlay_weights",
    "read",
    "read_trained",
    "remove",
    "weights_swapped",
]
