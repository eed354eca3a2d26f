"""What a checkpoint keeps of a split, so that trained samples are known when the data changes."""

import logging
import math
import zlib
from typing import Any

import numpy as np
import torch

from torchbed.data import hashes
from torchbed.data.described import Samples
from torchbed.engine import Data, UsageError
from torchbed.engine.data import SPLIT_REVISION

log = logging.getLogger(__name__)

STAGES = ("train", "val", "test")
TRAIN, VAL, TEST, UNUSED = range(4)  # A sample that is tied to several parts joins the lowest.
SHARED_BY_CHANCE = 0.05  # Other data may have so many of the known samples, such as short texts.


class SplitRecord:
    """Reads `data.split_record` as the checkpoint had it, and replaces it with today's.

    `settings` are the splitter's, and `stages` those that it holds out.
    """

    def __init__(
        self, data: Data, samples: Samples, settings: list[float], stages: list[str]
    ) -> None:
        self.data, self.samples, self.stages, own = data, samples, stages, data.split_record
        self.is_own = "of_weights" not in own  # If not, a new run starts from another's weights.
        self.earlier = earlier = own if self.is_own else own["of_weights"]
        self.revision = own.get("revision", SPLIT_REVISION)
        self.knows_samples = "keys" in earlier and samples.contents is not None
        source = zlib.crc32(samples.source.encode(errors="replace"))
        # Data that names no source is the same for a run that goes on.
        self.has_same_source = earlier.get("source") == source and bool(source or self.is_own)

        settings = [*settings, samples.groups is not None, samples.times is not None]
        arrays = samples.contents, samples.targets, samples.groups and samples.groups.codes
        drawn_from = f"{_checksum(*arrays, samples.times)} {self.revision}"
        self.entries: dict[str, Any] = {"revision": self.revision, "size": samples.size}
        self.entries |= {"settings": settings, "stages": stages, "source": source}
        self.entries |= {"drawn_from": drawn_from, "places": {}, "contents": {}}
        is_asked_alike = earlier.get("settings") == settings
        self.is_asked_alike = is_asked_alike and (self.is_own or earlier["stages"] == stages)
        is_same = all(earlier.get(key) == self.entries[key] for key in ("drawn_from", "stages"))
        # Unless the data has changed, a new draw gives the earlier split.
        self.has_changed = self.knows_samples and self.is_asked_alike and not is_same
        if (
            self.is_own
            and not self.knows_samples
            and earlier.get("size", samples.size) != samples.size
        ):
            raise UsageError(
                f"The data had {earlier['size']:,} samples and has {samples.size:,}, so some that "
                "were trained on would be held out. Restore it, or give the held-out splits as "
                "data of their own."
            )

    def known_parts(self) -> np.ndarray:
        """Each sample's part in the checkpoint, or `UNUSED` for a new one."""
        known = np.full(self.samples.size, UNUSED)
        for kind, keys in self.samples.known_by().items():
            found = np.full(self.samples.size, UNUSED)
            for part in (TEST, VAL, TRAIN):
                found[np.isin(keys, self.earlier["keys"][STAGES[part]].numpy())] = part
            # Files may have been renumbered, so a known content overrules the name.
            overrules = (found != UNUSED) & (kind == "content")
            known = np.where(overrules, found, np.minimum(known, found))
        return known

    def keep(self, known: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """Returns the known parts, with one for each new sample. `drawn` is a new run's split."""
        is_new, held, then = known == UNUSED, _count_held(known), self.earlier["held"]
        if 2 * held >= min(then, _count_held(drawn)):
            # A new sample may be an edited one that was trained on, so it isn't held out.
            parts, outcome = np.where(is_new, TRAIN, known), "join the training"
        else:
            parts, outcome = np.where(is_new, drawn, known), "are split anew, as other data"
            if all(self._places(x, parts) == self.earlier["places"].get(x) for x in self.stages):
                outcome = "have the places of the earlier ones, and count as edits of those"
            elif self.has_same_source or 1 - is_new.mean() > SHARED_BY_CHANCE:
                raise UsageError(
                    f"Only {held:,} of the {then:,} samples that the checkpoint held out are left, "
                    "and the new samples may be edited ones that it was trained on. Restore the "
                    "data, or train anew. If it is wholly other data, give it another path, or "
                    "give its validation and test as data of their own."
                )
        if (is_new.any() or held != then) and (self.is_own or not is_new.all()):
            log.warning(
                "The data has changed since the checkpoint. %d known samples stay held out, where "
                "it had %d. The %d new samples %s.",
                *(held, then, np.count_nonzero(is_new), outcome),
            )
        return parts

    def note(self, parts: np.ndarray | None, differs_from_first: bool = False) -> None:
        """Writes the record. A set that is too large to list has no `parts`."""
        samples, entries = self.samples, self.entries
        self.data.split_record = entries
        entries["first_revision"] = self.revision if differs_from_first else 1
        if parts is None:
            return
        for stage in ("train", *self.stages):
            self._note_stage(stage, samples, np.flatnonzero(parts == STAGES.index(stage)))
        if samples.contents is None:
            return
        entries["keys"], keys = {}, samples.known_by().values()
        for part, stage in enumerate(STAGES):
            found = np.concatenate([each[parts == part] for each in keys])
            if self.has_changed:  # Samples that are gone may come back.
                found = np.union1d(found, self.earlier["keys"][stage].numpy())
            entries["keys"][stage] = torch.from_numpy(found)
        entries["held"] = _count_held(parts)
        entries["contents"]["all"] = _checksum(samples.contents, samples.targets)
        if self.has_changed:
            entries["drawn_from"] = None
        self._check_first_weights(parts, differs_from_first)

    def note_given(self, stage: str, given: Samples, is_in_training: np.ndarray) -> None:
        """`is_in_training` marks the samples that today's training has too."""
        self._note_stage(stage, given, np.arange(given.size))
        if self.knows_samples and (count := self._count_trained(given, ~is_in_training)):
            self._object(
                f"The weights were trained on {count:,} samples of the {stage} split.",
                "Take those out of it, or train anew.",
            )

    def _check_first_weights(self, parts: np.ndarray, differs_from_first: bool) -> None:
        """Says what they know of the held-out samples, at each start of the run."""
        is_same_run = self.is_own or (self.is_asked_alike and not self.has_changed)
        leak = self.earlier.get("leak") if is_same_run else None
        if self.knows_samples and not self.is_asked_alike:
            if count := self._count_trained(self.samples, (parts == VAL) | (parts == TEST)):
                leak = f"The weights were trained on {count:,} of the samples that are held out."
                self._object(leak, "Keep the split's settings as the run had them.")
            elif self.has_same_source and self.stages and (self.known_parts() == UNUSED).all():
                log.warning(leak := "The first weights were trained on another split of this data.")
        elif (
            not self.is_asked_alike and self.earlier.get("drawn_from") == self.entries["drawn_from"]
        ):
            log.warning(leak := "The first weights were trained on another split of this data.")
        elif leak:
            log.warning("In an earlier run: %s", leak)
        elif differs_from_first and not self.is_own and self.earlier == {"revision": 1}:
            log.warning(
                "The first weights are from a release that split copies and groups otherwise. If "
                "they were trained on this data, they know some of the held-out samples."
            )
        self.entries["leak"] = leak

    def _object(self, problem: str, fix: str) -> None:
        """Pretraining on the held-out inputs may be meant, so other weights only get a warning."""
        if self.is_own:
            raise UsageError(f"{problem} {fix}")
        log.warning("%s Its scores may be too good.", problem)

    def _count_trained(self, samples: Samples, among: np.ndarray) -> int:
        """0 if chance explains the matches of the short hashes. It errs under once in 1,000."""
        trained = self.earlier["keys"]["train"].numpy()
        count = int(np.count_nonzero(np.isin(samples.known_by()["content"][among], trained)))
        expected = np.count_nonzero(among) * len(trained) / 2**32
        return count if count > expected + 40 * math.sqrt(expected) else 0

    def _note_stage(self, stage: str, samples: Samples, places: np.ndarray) -> None:
        targets = None if samples.targets is None else samples.targets[places]
        self.entries["places"][stage] = _checksum(places, targets)
        if samples.contents is not None:
            fields = {"content": samples.contents[places]}
            fields |= {} if targets is None else {"target": hashes.of_numbers(targets)}
            self.entries["contents"][stage] = f"{hashes.of_fields(fields).sum():016x}"  # unordered

    def _places(self, stage: str, parts: np.ndarray) -> str:
        places, targets = np.flatnonzero(parts == STAGES.index(stage)), self.samples.targets
        return _checksum(places, None if targets is None else targets[places])


def _count_held(parts: np.ndarray) -> int:
    return int(np.count_nonzero((parts == VAL) | (parts == TEST)))


def _checksum(*arrays: np.ndarray | None) -> str:
    checksum = 0
    for array in arrays:
        checksum = checksum if array is None else zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"
