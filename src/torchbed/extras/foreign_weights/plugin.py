"""Reads another program's weights, and gives a file's weights the task's names."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchbed.engine import Task, UsageError
from torchbed.engine.weights import fits, fits_mostly
from torchbed.extras.foreign_weights.reading import read_state_dict
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

Prefixes = tuple[str, str]  # the file's, and the task's that takes its place


def wrap_weights(
    weights: dict[str, Any] | None, task: Task, path: str | Path, prefix: str | None
) -> dict[str, Any]:
    """`weights` is None for a file that torchbed didn't write.

    With a `prefix` of "encoder:net", the file's `encoder.*` become the task's `net.*`.
    """
    weights = read_state_dict(Path(path)) if weights is None else weights
    if not prefix and fits_mostly(task, weights):
        return weights
    own = task.state_dict()
    theirs, ours = _parse(prefix) if prefix else _find_prefixes(own, weights, path)
    renamed = {ours + n.removeprefix(theirs): x for n, x in weights.items() if n.startswith(theirs)}
    if not any(name in own and fits(own[name], value) for name, value in renamed.items()):
        raise UsageError(f"weights_prefix={prefix} matches no tensor. {_examples(own, weights)}")
    if theirs or ours:
        log.info("%s", printable(f"The file's {theirs}* are taken as {ours}*."))
    if others := [name for name in weights if not name.startswith(theirs)]:
        log.info("Outside that prefix, and not taken: %s", printable(list_some(others, 6)))
    return renamed


def _parse(prefix: str) -> Prefixes:
    if prefix.count(":") != 1:
        raise UsageError(f"weights_prefix={prefix} needs the form FILE:MODEL, as in encoder:net")
    theirs, ours = (
        f"{part}." if part else "" for part in (x.strip(".") for x in prefix.split(":"))
    )
    return theirs, ours


def _find_prefixes(own: Mapping[str, Any], weights: Mapping[str, Any], run: str | Path) -> Prefixes:
    candidates = _fitting_prefixes(own, weights)
    if len(candidates) > 1:
        typed = [":".join(part.removesuffix(".") for part in pair) for pair in candidates]
        options = list_some([shlex.quote(f"weights_prefix={each}") for each in typed], 6)
        raise UsageError(
            f"weights_path={run} fits this model in several ways. Choose one: {printable(options)}"
        )
    if not candidates:
        raise UsageError(
            f"weights_path={run} hardly matches this model, and no other prefix helps. "
            f"{_examples(own, weights)} Choose the model "
            "that the run used, or take just a part with weights_prefix=FILE:MODEL."
        )
    return candidates[0]


def _fitting_prefixes(own: Mapping[str, Any], weights: Mapping[str, Any]) -> list[Prefixes]:
    """Those that place most of the task's or the file's tensors, and are no part of another."""
    own, weights = ({n: x for n, x in y.items() if isinstance(x, Tensor)} for y in (own, weights))
    by_ending = defaultdict(list)
    for source in weights:
        for theirs, ending in _cuts(source):
            by_ending[ending].append((theirs, source))
    placed: dict[Prefixes, set[tuple[str, str]]] = defaultdict(set)
    for name, tensor in own.items():
        for ours, ending in _cuts(name):
            for theirs, source in by_ending[ending]:
                if is_lazy(tensor) or tensor.shape == weights[source].shape:
                    placed[theirs, ours].add((source, name))

    enough = [pair for pair in placed if 2 * len(placed[pair]) > min(len(own), len(weights))]
    kept: list[Prefixes] = []
    for pair in sorted(enough, key=lambda pair: (-len(placed[pair]), len(pair[0]), pair)):
        if not any(placed[pair] <= placed[other] for other in kept):
            kept.append(pair)
    return kept


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """The name's start and the rest, cut before each of its parts."""
    yield "", name
    for place, char in enumerate(name, 1):
        if char == ".":
            yield name[:place], name[place:]


def _examples(own: Mapping[str, Any], weights: Mapping[str, Any]) -> str:
    theirs, ours = (next(iter(names), "nothing") for names in (weights, own))
    return printable(f"The file starts with {theirs}, and the model with {ours}.")
