"""Puts a checkpoint's weights into a task."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbed.engine.checkpoints.files import read
from torchbed.engine.contracts import Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)


def load_weights(task: Task, weights: dict[str, Any]) -> None:
    """Loads all of the weights, or explains why they don't fit."""
    own = task.state_dict()
    unfit = [name for name in own | weights if not _fits(own.get(name), weights.get(name))]
    if unfit:
        raise UsageError(
            f"The checkpoint doesn't fit this model ({list_some(unfit)}). Keep the model's "
            "settings, or start a new run from the parts that fit with weights_path=..."
        )
    overlay_weights(task, weights)


def overlay_weights(task: Task, weights: Mapping[str, Any]) -> None:
    """Loads the given weights, and keeps the others."""
    own = task.state_dict()  # it carries the modules' versions, without which some won't load
    own.update(weights)
    task.load_state_dict(own)


def load_matching_weights(task: Task, run: str | Path) -> None:
    """Loads the weights that fit. The rest, such as a head of another size, stay as they are."""
    own, weights = task.state_dict(), read(run)["state_dict"]
    fitting = {name: weights[name] for name in own if _fits(own[name], weights.get(name))}
    sizes = {name: parameter.numel() for name, parameter in task.named_parameters()}
    found = [size for name, size in sizes.items() if name in fitting]
    if 2 * len(found) < len(sizes) and 2 * sum(found) < sum(sizes.values()):
        raise UsageError(
            f"weights_path={run} hardly matches this model: {len(found)} of its {len(sizes)} "
            "tensors fit. Choose the model that the run used."
        )
    overlay_weights(task, fitting)
    fresh = [name for name in own if name not in fitting]
    log.info("Took the weights of %s. Re-initialised: %s", run, ", ".join(fresh) or "nothing")


def _fits(own: Any, other: Any) -> bool:
    if isinstance(own, Tensor) and isinstance(other, Tensor):
        return torch.nn.parameter.is_lazy(own) or own.shape == other.shape
    return (own is None) == (other is None)
