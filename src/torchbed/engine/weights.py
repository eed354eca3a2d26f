"""Puts a checkpoint's weights into a task."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchbed import extras
from torchbed.engine.checkpoints import Checkpoint, Fetch, ForeignFile, fetch, read
from torchbed.engine.modules import is_plain, restoring_state
from torchbed.engine.task import Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)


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
    task.split_record = checkpoint["split"]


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
def using_weights(task: Task, weights: Mapping[str, Any]) -> Iterator[None]:
    """The task has these weights in the block. Afterwards all of its state is as before."""
    with restoring_state(task, parameters=not weights), ExitStack() as undo:
        if weights:
            trained = {
                name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
                for name, value in task.state_dict().items()
            }
            undo.callback(overlay_weights, task, trained)
            overlay_weights(task, weights)
        yield


def load_matching_weights(
    task: Task, path: str | Path, prefix: str | None = None, fetch: Fetch = fetch
) -> list[str]:
    """`weights_path`: loads and names the weights that fit. The rest, such as a new head, stay."""
    try:
        saved = read(path, lazily=True)
        stored = fetch(saved["state_dict"])
    except ForeignFile:
        extras.refuse_deleted("weights_path=ANOTHER_PROGRAMS_FILE")
        saved, stored = {}, None
    if prefix:
        extras.refuse_deleted("weights_prefix")
    weights, own = extras.wrap("wrap_weights", stored, task, path, prefix), task.state_dict()
    if weights is stored and not fits_mostly(task, weights):
        raise UsageError(f"weights_path={path} hardly matches this model. Choose the run's model.")
    taken = {name: x for name, x in weights.items() if name in own and fits(own[name], x)}
    overlay_weights(task, taken)

    fresh = [name for name in own if name not in taken]
    log.info("Took the weights of %s. Re-initialised: %s", path, ", ".join(fresh) or "nothing")
    names = [name for name, _ in task.named_parameters()]
    head = names[-1].rpartition(".")[0] if names else ""
    unfit = [x for x in names if x in weights and x in fresh and x.rpartition(".")[0] != head]
    if unfit:  # What was learnt after such a layer has lost its input.
        log.warning(
            "The file has another shape for %s, which therefore start(s) untrained. If that is no "
            "new head, use the input size and the network's settings that the file was made with.",
            printable(list_some(unfit)),
        )
    if unused := [name for name in weights if name not in taken]:
        log.info("Not taken from the file: %s", printable(list_some(unused, 6)))
    then = saved.get("spec") or {}
    if differing := [key for key, x in task.spec.items() if repr(then.get(key, x)) != repr(x)]:
        log.info("They were trained on data that differs in: %s.", ", ".join(differing))
    return list(taken)


def fits_mostly(task: Task, weights: Mapping[str, Any]) -> bool:
    """Whether the weights have half of the task's parameters, by tensors or by numbers."""
    saved = task.state_dict().keys()
    own = {name: each for name, each in task.named_parameters() if name in saved}
    found = [x.numel() for name, x in own.items() if name in weights and fits(x, weights[name])]
    total = sum(each.numel() for each in own.values())
    return bool(found) and (2 * len(found) >= len(own) or 2 * sum(found) >= total)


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
