"""`weights_path`: starts a task from those of a file's weights that fit it."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from torchbed.engine.checkpoints.files import Fetch, ForeignFile, fetch, read
from torchbed.engine.checkpoints.foreign import read_state_dict
from torchbed.engine.checkpoints.weights import fits, overlay_weights
from torchbed.engine.contracts import Task
from torchbed.utils.errors import UsageError
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

Prefixes = tuple[str, str]  # the file's, and the task's that takes its place


def load_matching_weights(
    task: Task, run: str | Path, prefix: str | None = None, fetch: Fetch = fetch
) -> list[str]:
    """Loads and names the weights that fit. The rest, such as a head of another size, stay.

    With a `prefix` of "encoder:net", the file's `encoder.*` are the task's `net.*`.
    """
    try:
        saved = read(run, lazily=True)
        weights = fetch(saved["state_dict"])
    except ForeignFile:
        saved, weights = {}, read_state_dict(Path(run))
    own = task.state_dict()
    prefixes = _parse(prefix) if prefix else _find_prefixes(task, weights, run)
    if not (sources := _match(own, weights, prefixes)):
        raise UsageError(f"weights_prefix={prefix} matches no tensor. {_examples(own, weights)}")
    overlay_weights(task, {name: weights[source] for name, source in sources.items()})

    if any(prefixes):
        log.info("%s", printable("The file's {}* are taken as {}*.".format(*prefixes)))
    fresh = [name for name in own if name not in sources]
    log.info("Took the weights of %s. Re-initialised: %s", run, ", ".join(fresh) or "nothing")
    _warn_of_other_shapes(task, weights, prefixes)
    used = set(sources.values())
    if unused := [name for name in weights if name not in used]:
        log.info("Not taken from the file: %s", printable(list_some(unused, 6)))
    then = saved.get("spec") or {}
    if differing := [key for key, x in task.spec.items() if repr(then.get(key, x)) != repr(x)]:
        log.info("They were trained with another spec. It differs in: %s.", ", ".join(differing))
    return list(sources)


def _warn_of_other_shapes(task: Task, weights: Mapping[str, Any], pair: Prefixes) -> None:
    """That is expected of the last layer. Elsewhere, what was learnt after it loses its input."""
    (theirs, ours), own = pair, dict(task.named_parameters())
    last = next(reversed(own), "").rpartition(".")[0]
    unfit = [
        name
        for name, tensor in own.items()
        if name.startswith(ours) and name.rpartition(".")[0] != last
        if not fits(tensor, weights.get(theirs + name.removeprefix(ours), tensor))
    ]
    if unfit:
        log.warning(
            "The file has another shape for %s, which therefore start(s) untrained. If that is no "
            "new head, use the input size and the network's settings that the file was made with.",
            printable(list_some(unfit)),
        )


def _parse(prefix: str) -> Prefixes:
    if prefix.count(":") != 1:
        raise UsageError(f"weights_prefix={prefix} needs the form FILE:MODEL, as in encoder:net")
    theirs, ours = (
        f"{part}." if part else "" for part in (x.strip(".") for x in prefix.split(":"))
    )
    return theirs, ours


def _match(own: Mapping[str, Any], weights: Mapping[str, Any], pair: Prefixes) -> dict[str, str]:
    """The task's names that the file has a fitting entry for, each with that entry's name."""
    theirs, ours = pair
    sources = {name: theirs + name.removeprefix(ours) for name in own if name.startswith(ours)}
    return {n: x for n, x in sources.items() if x in weights and fits(own[n], weights[x])}


def _find_prefixes(task: Task, weights: Mapping[str, Any], run: str | Path) -> Prefixes:
    own = task.state_dict()
    sizes = {name: each.numel() for name, each in task.named_parameters() if name in own}
    found = [sizes[name] for name in _match(own, weights, ("", "")) if name in sizes]
    if found and (2 * len(found) >= len(sizes) or 2 * sum(found) >= sum(sizes.values())):
        return "", ""
    candidates = _fitting_prefixes(own, weights)
    if candidates[1:]:
        typed = [":".join(part.removesuffix(".") for part in pair) for pair in candidates]
        options = list_some([shlex.quote(f"weights_prefix={each}") for each in typed], 6)
        raise UsageError(
            f"weights_path={run} fits this model in several ways. Choose one: {printable(options)}"
        )
    if not candidates:
        raise UsageError(
            f"weights_path={run} hardly matches this model: {len(found)} of its {len(sizes)} "
            f"tensors fit, and no other prefix helps. {_examples(own, weights)} Choose the model "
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
