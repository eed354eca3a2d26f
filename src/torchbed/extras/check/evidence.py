"""What a trial has seen, and where two trials first differ. Nothing here loads torch."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

import numpy as np

# "weight" is a tensor that an optimizer trains, and "frozen" any other parameter.
Kind = Literal["batch", "gradient", "weight", "frozen", "buffer", "metric"]

# How far two results may lie apart that differ only in the order of their sums, as a share.
OF_SCORES, OF_FIRST_GRADIENTS = 1e-4, 1e-3
OF_LATER_UPDATES = 0.1  # Adam and the kinks of ReLU magnify rounding from update to update.


class Reason(StrEnum):
    """Why results may differ although the code is right."""

    RANDOM_TRAINING = "the training draws random numbers, as dropout does"
    RANDOM_EVALUATION = "the evaluation's step draws random numbers"
    RANDOM_COLLATE = "the collate function draws random numbers"
    BATCH_NORM = "BatchNorm takes its statistics from the samples that it is given"
    SPECTRAL_NORM = "a spectral norm is estimated anew in each forward pass"
    COUPLED_TRAINING = "the loss couples a batch's samples through all_gather"
    COUPLED_EVALUATION = "the evaluation's step couples a batch's samples through all_gather"
    SIXTEEN_BITS = "some weights have 16 bits, whose rounding would hide a fault"
    READY_BATCHES = "data.train comes in ready batches"
    SAMPLED_BATCHES = "data.batch_sampler chooses the batches"
    SHARDED = "each process reads a share of its own"
    DROPS_LAST = "data.drop_last leaves out other samples at another batch size"
    PLATEAU = "the scheduler goes by the validation's score"


class Place(NamedTuple):
    step: int  # 0 is before the first update
    kind: Kind
    name: str

    def __str__(self) -> str:
        what = {"batch": "the batch", "gradient": f"the gradient of {self.name}"}
        when = "at" if self.kind in what else "after"
        when = f"{when} update {self.step}" if self.step else "before the first update"
        return f"{what.get(self.kind, self.name)} differs {when}"


class Summary(NamedTuple):
    checksum: int  # of all the numbers
    values: np.ndarray  # some of them, evenly spaced


@dataclass
class Evidence:
    seen: dict[Place, Summary] = field(default_factory=dict)  # in the order of the run
    epochs: dict[int, int] = field(default_factory=dict)  # each update's
    scores: dict[str, float] = field(default_factory=dict)  # of the final weights
    attributes: dict[str, float] = field(default_factory=dict)  # the user's numbers, at the end
    scores_by_batch_size: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    reasons: set[Reason] = field(default_factory=set)
    batch_size: int = 0
    has_workers: bool = False
    has_line_search: bool = False  # It magnifies rounding without bound.

    def batches(self) -> list[int]:
        return [each.checksum for place, each in self.seen.items() if place.kind == "batch"]

    def first_reason(self, reasons: Iterable[Reason]) -> Reason | None:
        return next((each for each in reasons if each in self.reasons), None)


class Difference(NamedTuple):
    place: Place
    text: str


def first_unequal(one: Evidence, other: Evidence, places: Collection[Place]) -> Difference | None:
    """Compares bit for bit."""
    for place in places:
        ours, theirs = one.seen[place], other.seen.get(place)
        if theirs is None or ours.checksum != theirs.checksum:
            return _describe(place, ours, theirs)
    return None


def first_beyond_rounding(
    one: Evidence, other: Evidence, places: Collection[Place]
) -> Difference | None:
    """Compares runs that have divided their batches differently.

    It goes by gradients, since Adam turns a gradient's rounding into whole steps of a weight. Of
    buffers and frozen weights, it compares what has changed since the start.
    """
    groups: dict[tuple[int, Kind], list[Place]] = defaultdict(list)
    for place in places:
        is_scored = place.kind == "metric" and place.name.startswith("val/")
        is_in_time = place.step <= 1 or not one.has_line_search
        if is_in_time and (is_scored or place.kind in ("gradient", "frozen", "buffer")):
            groups[place.step, place.kind].append(place)
    for group in groups.values():
        if found := _first_outlier(one, other, group):
            return _describe(found, one.seen[found], other.seen.get(found))
    return None


def first_other_score(one: Mapping[str, float], other: Mapping[str, float]) -> str | None:
    """Says which score differs by more than rounding."""
    for name, score in one.items():
        if name not in other:
            return f"{name} is missing"
        if not _is_close(score, other[name], OF_SCORES, 1e-6):
            return f"{name} is {score:.6g} against {other[name]:.6g}"
    return None


def _first_outlier(one: Evidence, other: Evidence, group: list[Place]) -> Place | None:
    """The group's places have one step and one kind."""
    step, kind, _ = group[0]
    sizes, errors = {}, {}
    for place in group:
        ours = one.seen[place].values
        if place not in other.seen or (theirs := other.seen[place].values).shape != ours.shape:
            return place
        if kind == "metric":
            share, least = (OF_LATER_UPDATES, 0.02) if step else (OF_SCORES, 1e-6)
            if not _is_close(ours[0], theirs[0], share, least):
                return place
            continue
        start = one.seen.get(place._replace(step=0))
        change = ours - start.values if start and start.values.shape == ours.shape else ours
        sizes[place] = _norm(change)
        errors[place] = max(_norm(ours - theirs) - 1e-6 * _norm(ours), 0)
    total = math.hypot(*sizes.values())
    if kind == "gradient" and step == 1:
        beyond = (x for x in group if errors[x] > OF_FIRST_GRADIENTS * (sizes[x] + total / 100))
        return next(beyond, None)
    is_beyond = math.hypot(*errors.values()) > OF_LATER_UPDATES * total
    return max(errors, key=errors.__getitem__) if is_beyond else None


def _describe(place: Place, ours: Summary, theirs: Summary | None) -> Difference:
    if theirs is None:
        return Difference(place, f"{place}: only one of the runs has it")
    if place.kind == "metric":
        return Difference(place, f"{place}: {ours.values[0]:.8g} against {theirs.values[0]:.8g}")
    is_measurable = ours.values.shape == theirs.values.shape and _norm(ours.values) > 0
    share = _norm(ours.values - theirs.values) / _norm(ours.values) if is_measurable else 0
    return Difference(place, f"{place}, by {100 * share:.2g}%" if 0 < share < 1 else str(place))


def _is_close(one: float, other: float, share: float, least: float) -> bool:
    return bool(np.isclose(one, other, share, least, equal_nan=True))


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values))
