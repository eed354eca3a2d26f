"""What a checkpoint keeps of a split, so that trained samples are known when the data changes.

`docs/formats.md` lists the record's keys.
"""

import logging
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from torchbed.data import hashes
from torchbed.engine import Data, UsageError
from torchbed.engine.data import SPLIT_REVISION

log = logging.getLogger(__name__)

STAGES = ("train", "val", "test")
TRAIN, VAL, TEST, UNUSED = range(4)  # A sample that is tied to several parts joins the lowest.
AS_OTHER_DATA = (
    "are split anew. If they are the earlier ones in another form, trained samples may be scored"
)


class Groups(NamedTuple):
    names: Sequence[str]  # each once
    codes: np.ndarray  # each sample's place in `names`

    @classmethod
    def of(cls, each: Iterable[str]) -> Self:
        places: dict[str, int] = {}
        codes = [places.setdefault(name, len(places)) for name in each]
        return cls(list(places), np.array(codes, dtype=np.int64))

    def names_of(self, samples: Any) -> list[str]:
        return [self.names[code] for code in np.unique(self.codes[samples])]


@dataclass
class Samples:
    """What is known of each sample before the split."""

    size: int
    contents: np.ndarray | None = None  # hashes, which are equal for copies; None: not read
    targets: np.ndarray | None = None  # Integers are classes.
    classes: Sequence[str] = ()
    groups: Groups | None = None
    times: np.ndarray | None = None
    names: np.ndarray | None = None  # hashes, by which an edited sample is still known

    @property
    def labels(self) -> np.ndarray | None:
        is_classes = self.targets is not None and self.targets.dtype.kind == "i"
        return self.targets if is_classes else None

    @cached_property
    def distinct(self) -> int:
        if self.contents is None:
            return self.size
        return 1 + int(np.count_nonzero(np.diff(np.sort(self.contents))))

    @property
    def has_copies(self) -> bool:
        return self.distinct < self.size

    def numbered(self) -> Self:
        """Tells copies apart by their order."""
        if self.contents is None or not self.has_copies:
            return self
        order = np.argsort(self.contents, kind="stable")
        contents, ordered = self.contents.copy(), self.contents[order]
        contents[order] += (np.arange(self.size) - ordered.searchsorted(ordered)).astype(np.uint64)
        return replace(self, contents=contents)

    def known_by(self) -> dict[str, np.ndarray]:
        """All by which a sample is known, in 32 bits. A false match only moves it to training."""
        groups = self.groups and hashes.of_texts(self.groups.names)[self.groups.codes]
        found = {"name": self.names, "content": self.contents, "group": groups}
        return {
            kind: x.astype(np.uint32).view(np.int32) for kind, x in found.items() if x is not None
        }


class SplitRecord:
    """Reads `data.split_record` as the checkpoint had it, and replaces it with today's."""

    def __init__(self, data: Data, settings: list[float]) -> None:
        self.data, self.settings, own = data, settings, data.split_record
        self.is_own = "of_weights" not in own  # If not, a new run starts from another's weights.
        self.earlier = own if self.is_own else own["of_weights"]
        self.revision = own.get("revision", SPLIT_REVISION)
        self.knows_samples = "keys" in self.earlier
        self.has_changed = False

    def known_parts(self, samples: Samples, stages: list[str]) -> np.ndarray | None:
        """Each sample's earlier part, or `UNUSED`. None if a new draw gives the earlier split."""
        earlier = self.earlier
        if samples.contents is None:
            self.note_size(samples.size)
        elif self.knows_samples and earlier["settings"] == self.settings:
            self.has_changed = earlier["drawn_from"] != self._source(samples, stages)
        return self._look_up(samples) if self.has_changed else None

    def keep(self, known: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """The known parts, and for each new sample its own.

        A new sample may be an edited one that was trained on, so it isn't held out. Only if most
        held-out samples are gone is this other data, whose new samples take their drawn parts.
        """
        is_new = known == UNUSED
        held, then = np.count_nonzero((known == VAL) | (known == TEST)), self.earlier["held"]
        is_other = 2 * held < then
        if (is_new.any() or held != then) and (self.is_own or not is_new.all()):
            log.warning(
                "The data has changed since the checkpoint. By their earlier splits, %d samples "
                "are held out, where it had %d. The %d new ones %s.",
                *(held, then, np.count_nonzero(is_new)),
                AS_OTHER_DATA if is_other else "join the training",
            )
        return np.where(is_new, drawn if is_other else TRAIN, known)

    def note(
        self, samples: Samples, parts: np.ndarray, stages: list[str], differs_from_first: bool
    ) -> None:
        record = self.note_size(samples.size)
        record["first_revision"] = self.revision if differs_from_first else 1
        for stage in ("train", *stages):
            self._note_stage(stage, samples, np.flatnonzero(parts == STAGES.index(stage)))
        if samples.contents is None:
            return
        if self.knows_samples and self.earlier["settings"] != self.settings:
            self._refuse_other_settings(samples, parts)
        elif differs_from_first and not self.is_own and self.earlier == {"revision": 1}:
            log.warning(
                "The first weights are from a release that split copies and groups otherwise. If "
                "they were trained on this data, they know some of the held-out samples."
            )
        keys = samples.known_by().values()
        record["keys"] = {}
        for part, stage in enumerate(STAGES):
            found = np.concatenate([each[parts == part] for each in keys])
            if self.has_changed:  # Samples that are gone may come back.
                found = np.union1d(found, self.earlier["keys"][stage].numpy())
            record["keys"][stage] = torch.from_numpy(found)
        record["held"] = int(np.count_nonzero((parts == VAL) | (parts == TEST)))
        record["drawn_from"] = None if self.has_changed else self._source(samples, stages)
        record["contents"]["all"] = _checksum(samples.contents, samples.targets)

    def note_size(self, size: int) -> dict[str, Any]:
        """Starts the record. Samples that aren't read are known by their places alone."""
        if self.is_own and not self.knows_samples and self.earlier.get("size", size) != size:
            raise UsageError(
                f"data.train had {self.earlier['size']:,} samples and has {size:,}, so some that "
                "were trained on would be held out. Restore it, or give a data.val."
            )
        basics = {"revision": self.revision, "settings": self.settings, "size": size}
        self.data.split_record = basics | {"places": {}, "contents": {}}
        return self.data.split_record

    def note_given(self, stage: str, samples: Samples) -> None:
        self._note_stage(stage, samples, np.arange(samples.size))

    def _note_stage(self, stage: str, samples: Samples, places: np.ndarray) -> None:
        record = self.data.split_record
        targets = None if samples.targets is None else samples.targets[places]
        record["places"][stage] = _checksum(places, targets)
        if samples.contents is not None:
            fields = {"content": samples.contents[places]}
            fields |= {} if targets is None else {"target": hashes.of_numbers(targets)}
            record["contents"][stage] = f"{hashes.of_fields(fields).sum():016x}"  # in any order

    def _look_up(self, samples: Samples) -> np.ndarray:
        known = np.full(samples.size, UNUSED)
        for kind, keys in samples.known_by().items():
            found = np.full(samples.size, UNUSED)
            for part in (TEST, VAL, TRAIN):
                found[np.isin(keys, self.earlier["keys"][STAGES[part]].numpy())] = part
            # Files may have been renumbered, so a known content overrules the name.
            overrules = (found != UNUSED) & (kind == "content")
            known = np.where(overrules, found, np.minimum(known, found))
        return known

    def _refuse_other_settings(self, samples: Samples, parts: np.ndarray) -> None:
        trained = np.isin(samples.known_by()["content"], self.earlier["keys"]["train"].numpy())
        if count := np.count_nonzero(trained & ((parts == VAL) | (parts == TEST))):
            problem = f"The weights were trained on {count:,} of the samples that are held out now"
            if self.is_own:
                raise UsageError(f"{problem}. Keep the split's settings as the run had them.")
            log.warning("%s, with other settings for the split. Scores may be too good.", problem)

    def _source(self, samples: Samples, stages: list[str]) -> str:
        """A checksum of all that the draw rests on, beside the settings."""
        codes = samples.groups and samples.groups.codes
        arrays = samples.contents, samples.targets, codes, samples.times
        return f"{_checksum(*arrays)} {self.revision} {' '.join(stages)}"


def _checksum(*arrays: np.ndarray | None) -> str:
    checksum = 0
    for array in arrays:
        checksum = checksum if array is None else zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"
