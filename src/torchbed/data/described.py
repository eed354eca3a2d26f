"""What a data class tells the `Splitter` about its samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from torchbed.data import hashes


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
    source: str = ""  # the file or the folder that they come from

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
        """The hashes by which a checkpoint knows each sample, cut to 32 bits."""
        groups = self.groups and hashes.of_texts(self.groups.names)[self.groups.codes]
        found = {"name": self.names, "content": self.contents, "group": groups}
        return {
            kind: x.astype(np.uint32).view(np.int32) for kind, x in found.items() if x is not None
        }
