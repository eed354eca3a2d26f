"""Decides which samples are held out, for every kind of data.

1. Copies of a sample stay in one split, and so do the samples of a group.
2. With times, the latest samples are held out. Otherwise they are drawn by the seed.
3. If the data has changed since a checkpoint, each sample keeps the split that it had.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Literal

import numpy as np

from torchbed.data import draws
from torchbed.data.described import Samples
from torchbed.data.split_record import STAGES, TRAIN, UNUSED, SplitRecord
from torchbed.engine import Data, Role, UsageError
from torchbed.utils.hints import Count, Range
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)

DEFAULT_FOLDS = 5
MOST_REPEATS = 10  # on average. With more, they look like a few values that come again by chance.
IF_INDEPENDENT = "If equal samples are independent draws, set data.independent_repeats=true."

Folds = Annotated[Annotated[int, Range(2)] | None, Role.SPLIT]
Fold = Annotated[Count | None, Role.SPLIT, Role.REPLICATE]
Repeats = Annotated[bool | None, Role.SPLIT]


@dataclass(kw_only=True)
class Splitter:
    # How samples are drawn if none is tied to another, and there are no folds:
    # - "random" ignores the classes, and takes both fractions of all samples;
    # - "stratified" keeps the classes' shares, and takes the validation's of what the test leaves;
    # - "per_class" is like it, but each class gives at least one sample.
    draw: Literal["random", "stratified", "per_class"] = "random"
    test_fraction: float = 0
    val_fraction: float = 0
    seed: int = 0
    folds: int | None = None
    fold: int | None = None
    independent_repeats: bool | None = None

    def __post_init__(self) -> None:
        if self.fold is None and self.folds:
            raise UsageError(
                f"data.folds={self.folds} needs the fold to validate on: data.fold=0, or for all "
                f"of them -m data.fold={','.join(map(str, range(self.folds)))}"
            )
        self.folds = 0 if self.fold is None else self.folds or DEFAULT_FOLDS
        if self.fold is not None and not 0 <= self.fold < self.folds:
            raise UsageError(
                f"data.fold={self.fold} is none of {self.folds} folds, which count from 0 to "
                f"{self.folds - 1}. Choose one of those, or raise data.folds."
            )

    def split(self, data: Data, samples: Samples, given: Collection[str] = ()) -> "Split":
        """Divides the samples. `given` names the stages that have data of their own."""
        wanted = {"test": self.test_fraction, "val": self.val_fraction or self.folds}
        stages = [stage for stage in wanted if wanted[stage] and stage not in given]
        if self.independent_repeats:
            samples = samples.numbered()
        record = self._record(data, samples, stages)
        # A run from before copies were kept together keeps its split.
        ties = _tie(samples, with_copies=record.revision > 1 and bool(stages))
        known = record.known_parts() if record.has_changed else None

        if samples.times is not None:
            parts = self._latest(samples.times, stages)
            # What is tied to an earlier part can't join it, since that would train on the future.
            earliest = _lowest(parts if known is None else np.minimum(parts, known), ties)
            if late := np.count_nonzero(earliest < parts):
                log.info("Left out %d sample(s) whose group or copy is in an earlier split.", late)
            parts[earliest < parts] = UNUSED
        else:
            parts = self._drawn(samples, ties, stages, record.revision)
            if known is not None:
                parts = record.keep(_lowest(known, ties), parts)

        is_tied = samples.has_copies or (samples.groups is not None and samples.labels is not None)
        record.note(parts, differs_from_first=is_tied and bool(stages))
        split = Split(data, record, samples, parts, stages, bool(self.independent_repeats))
        for stage in stages:
            split.check_held_out(stage)
        return split

    def split_large(self, data: Data, size: int) -> list[draws.ComputedIndices]:
        """The training and validation indices of a set that is too large to list."""
        self._record(data, Samples(size), ["val"]).note(None)
        count = self._count("val", size, size)
        return [draws.ComputedIndices(size, count, self.seed, side) for side in (False, True)]

    def _record(self, data: Data, samples: Samples, stages: list[str]) -> SplitRecord:
        return SplitRecord(data, samples, [float(x or 0) for x in astuple(self)[1:]], stages)

    def _latest(self, times: np.ndarray, stages: list[str]) -> np.ndarray:
        if self.folds:
            raise UsageError("Folds would train on the future. Leave out data.fold, or data.time.")
        parts = np.full(len(times), TRAIN)
        for stage in stages:
            rest = np.sort(times[parts == TRAIN])
            start = rest[-self._count(stage, len(rest), len(times))]
            if start == rest[0] and not len(later := rest[rest > start]):
                raise UsageError(f"data.time has too few different values for a {stage} split.")
            start = later[0] if start == rest[0] else start  # One time stays in one split.
            parts[(parts == TRAIN) & (times >= start)] = STAGES.index(stage)
        return parts

    def _drawn(
        self, samples: Samples, ties: np.ndarray | None, stages: list[str], revision: int
    ) -> np.ndarray:
        has_copies = ties is not None and revision > 1 and samples.has_copies
        if has_copies and samples.groups is None and samples.size > MOST_REPEATS * samples.distinct:
            raise UsageError(
                f"The {samples.size:,} samples have only {samples.distinct:,} different inputs. "
                f"{IF_INDEPENDENT} If they are copies, remove them."
            )
        parts = np.full(samples.size, TRAIN)
        for stage in stages:
            rest = np.flatnonzero(parts == TRAIN)
            labels = None if samples.labels is None else samples.labels[rest]
            if ties is None and not (self.folds and stage == "val") and self.draw != "stratified":
                is_held = self._draw_untied(stage, samples, rest)
            else:
                groups = np.arange(len(rest)) if ties is None else _renumbered(ties[rest])
                shares, held = self._shares(stage, len(rest), samples.size)
                dealt = draws.deal(groups, labels, shares, self.seed)
                if ties is not None and labels is not None and revision > 1:
                    draws.even_out(dealt, groups, labels, shares, self.seed)
                is_held = dealt[groups] == held
                is_small = has_copies and is_held.mean() < shares[held] / sum(shares) / 2
                if len(np.unique(dealt)) < len(shares) or (is_small and len(rest) > 100):
                    raise self._too_few(stage, samples, len(dealt), has_copies)
            parts[rest[is_held]] = STAGES.index(stage)
        if has_copies:
            copies = f"{samples.size - samples.distinct:,} of {samples.size:,} samples"
            log.info("%s repeat another, and stay in its split. %s", copies, IF_INDEPENDENT)
        return parts

    def _draw_untied(self, stage: str, samples: Samples, rest: np.ndarray) -> np.ndarray:
        if self.draw == "random":
            count = self._count(stage, len(rest), samples.size)
            return draws.at_random(len(rest), count, self.seed)
        assert samples.labels is not None
        fraction, seed = getattr(self, f"{stage}_fraction"), f"{self.seed} {stage}"
        return draws.per_class(samples.labels[rest], samples.classes, fraction, seed)

    def _shares(self, stage: str, rest: int, total: int) -> tuple[list[float], int]:
        """The share of each part, and which of them is held out."""
        if self.folds and stage == "val":
            return [1] * self.folds, self.fold or 0
        fraction = getattr(self, f"{stage}_fraction")
        if self.draw == "random":
            fraction *= total / rest
        return [max(1 - fraction, 1e-12), fraction], 1

    def _count(self, stage: str, rest: int, total: int) -> int:
        fraction = getattr(self, f"{stage}_fraction")
        if (count := max(1, round(fraction * (total if self.draw == "random" else rest)))) >= rest:
            raise UsageError(
                f"data.{stage}_fraction={fraction} leaves none of {rest} samples to train on. "
                "Lower it."
            )
        return count

    def _too_few(self, stage: str, samples: Samples, count: int, has_copies: bool) -> UsageError:
        units = "different samples" if has_copies else "samples"
        units = units if samples.groups is None else "groups"
        advice = f" Copies count as one, and join their groups. {IF_INDEPENDENT}" * has_copies
        if self.folds and stage == "val" and count < self.folds:
            return UsageError(
                f"data.folds={self.folds} is more than there are {units}: {count}. "
                f"Lower it.{advice}"
            )
        key = "folds" if self.folds and stage == "val" else f"{stage}_fraction"
        return UsageError(
            f"data.{key}={getattr(self, key)} leaves one side empty, or nearly. Change it, or "
            f"give more {units} than {count}.{advice}"
        )


@dataclass
class Split:
    """What `Splitter.split` has decided."""

    data: Data
    record: SplitRecord
    samples: Samples
    parts: np.ndarray  # each sample's, as an index into `STAGES`
    held_out: Sequence[str]  # the stages that were taken from the samples
    independent_repeats: bool

    def __getitem__(self, stage: str) -> np.ndarray:
        """The indices of the stage's samples, in order."""
        is_used = stage == "train" or stage in self.held_out
        return np.flatnonzero((self.parts == STAGES.index(stage)) & is_used)

    def check_held_out(self, stage: str) -> None:
        samples = self.samples
        if (self.record.has_changed or samples.times is not None) and not len(self[stage]):
            cause, fix = "has its group or a copy in an earlier split", "Leave out data.group"
            if self.record.has_changed:
                cause, fix = "is new, or was in another split before", "Restore the data"
            raise UsageError(
                f"No sample is left for the {stage} split: each {cause}. {fix}, or hold out more "
                "in a new run."
            )
        if samples.labels is not None and len(self[stage]):
            refuse_missing_class(self.data, stage, labels := samples.labels[self[stage]], samples)
            is_tied = samples.has_copies or samples.groups is not None
            if is_tied and (names := _missing_classes(labels, samples)):
                cause = "since copies and groups stay together"
                log.warning("The %s split has no sample of the class %s, %s.", stage, names, cause)

    def add_given(self, stage: str, given: Samples) -> None:
        """Notes a split that came as data of its own, and says what it shares with the training."""
        train, samples = self["train"], self.samples
        is_shared = np.ones(given.size, dtype=bool)  # Independent draws may well be equal.
        if not self.independent_repeats and samples.contents is not None:
            is_shared = say_shared(self.data, stage, given.contents, samples.contents[train])
        self.record.note_given(stage, given, is_shared)
        if given.groups is not None and samples.groups is not None:
            trained = set(samples.groups.names_of(train))
            if shared := sorted(trained.intersection(given.groups.names_of(slice(None)))):
                found = printable(list_some(shared))
                log.warning("data.group: the %s split and the training both have %s.", stage, found)
        if given.labels is not None:
            refuse_missing_class(self.data, stage, given.labels, samples)

    def refuse_unless_recorded(self, source: str) -> None:
        """For data that isn't what its spec describes."""
        if self.held_out and not self.record.knows_samples:
            raise UsageError(
                f"{printable(source)} has changed, and the run doesn't record which samples it "
                "trained on, so those might be scored. Restore the data, or train anew. To score "
                "other data, give it as the test split."
            )


def say_shared(
    data: Data, stage: str, own: Any, trained: Any, is_complete: bool = True
) -> np.ndarray:
    """Takes the hashes of a given split and of the training. Returns which the two share."""
    # The other kind overflows on large hashes in NumPy 2.0.
    if count := np.count_nonzero(is_shared := np.isin(own, trained, kind="sort")):
        found = f"{count:,} of {len(own):,}" if is_complete else f"At least {count:,}"
        log.warning(
            "%s samples of the %s split are in the training too, so its scores may be too good.",
            *(found, stage),
        )
        shared = data.split_record.get("shared", {}) | {stage: found}  # Reports repeat it.
        data.split_record = data.split_record | {"shared": shared}
    return is_shared


def refuse_missing_class(data: Data, stage: str, labels: np.ndarray, whole: Samples) -> None:
    """A metric that averages over the classes counts a missing one as 0, or leaves it out."""
    metric = data.task_needs.get("every_class")
    if metric and (names := _missing_classes(labels, whole)):
        raise UsageError(
            f"The {stage} split has no sample of the class {names}, which {metric} needs. Give "
            "that split more samples, or leave out that class or that metric."
        )


def _missing_classes(labels: np.ndarray, whole: Samples) -> str:
    missing = [] if whole.labels is None else np.setdiff1d(whole.labels, labels).tolist()
    names = dict(enumerate(whole.classes))
    return printable(list_some([names.get(label, str(label)) for label in missing if label >= 0]))


def _tie(samples: Samples, with_copies: bool) -> np.ndarray | None:
    """A number that the samples of a group share, and so do copies. None if nothing ties any."""
    groups = None if samples.groups is None else samples.groups.codes
    if not (with_copies and samples.has_copies):
        return groups
    # A sample's number is the first index of any that it is tied to, also through others.
    ties, copies = np.arange(samples.size), _renumbered(samples.contents)
    while not np.array_equal(joined := _lowest(_lowest(ties, copies), groups), ties):
        ties = joined[joined]
    return ties


def _lowest(values: np.ndarray, ties: np.ndarray | None) -> np.ndarray:
    """For each sample, the lowest value of those that are tied to it."""
    if ties is None:
        return values
    lowest = np.full(ties.max() + 1, values.max())
    np.minimum.at(lowest, ties, values)
    return lowest[ties]


def _renumbered(values: Any) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
