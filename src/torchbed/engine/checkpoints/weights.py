"""Puts a checkpoint's weights into a task."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchbed.engine.checkpoints.files import Checkpoint, Fetch, fetch
from torchbed.engine.contracts import Task
from torchbed.engine.modules import is_plain
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some


def load_weights(task: Task, weights: dict[str, Any]) -> None:
    """Loads all of the weights, or explains why they don't fit."""
    own = task.state_dict()
    unfit = [
        name
        for name in own | weights
        if not fits(own.get(name), weights.get(name))
        and not (name in weights and _is_buffer(task, name))
    ]
    if unfit:
        raise UsageError(
            f"The checkpoint doesn't fit this model ({list_some(unfit)}). Keep the model's "
            "settings, or start a new run from the parts that fit with weights_path=..."
        )
    overlay_weights(task, weights)


def load_trained(task: Task, checkpoint: Checkpoint, fetch: Fetch = fetch) -> None:
    """Loads the weights for evaluation, with the progress at which they were saved."""
    load_weights(task, fetch(checkpoint["state_dict"]))
    task.trainer_progress.set(**progress_of(checkpoint))


def progress_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint["state"]["task"]["progress"]


def overlay_weights(task: Task, weights: Mapping[str, Any]) -> None:
    """Loads the given weights, and keeps the others."""
    weights = {**task.state_dict(), **weights}
    for name, value in weights.items():
        if isinstance(value, Tensor) and _is_buffer(task, name):
            _make_room(task, name, value)
    own = task.state_dict()  # it carries the modules' versions, without which some won't load
    own.update(weights)
    task.load_state_dict(own)


@contextmanager
def weights_swapped(task: Task, weights: Mapping[str, Any]) -> Iterator[None]:
    if not weights:
        yield
        return
    trained = {
        name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for name, value in task.state_dict().items()
    }
    try:
        overlay_weights(task, weights)
        yield
    finally:
        overlay_weights(task, trained)


def _is_buffer(task: Task, name: str) -> bool:
    try:
        task.get_buffer(name)
    except AttributeError:
        return False
    return True


def _make_room(task: Task, name: str, saved: Tensor) -> None:
    """Replaces a buffer that can't be copied into: it has grown, say, or started as None."""
    own: Tensor | None = task.get_buffer(name)
    if own is None:
        room = saved.to(next(task.parameters(), saved).device, copy=True)
    elif is_lazy(own) or (is_plain(own) and own.shape == saved.shape):
        return
    else:
        room = saved.clone().to(own.device, own.dtype)
    owner, _, attribute = name.rpartition(".")
    setattr(task.get_submodule(owner), attribute, room)


def fits(own: Any, other: Any) -> bool:
    if isinstance(own, Tensor) and isinstance(other, Tensor):
        return is_lazy(own) or own.shape == other.shape
    return (own is None) == (other is None)
