"""Guards the end of a sequence of tokens, which is held out, against changes to the sequence."""

import zlib
from collections.abc import Callable

import numpy as np

from torchbed.engine import Data, UsageError
from torchbed.utils.text import printable

PROBE = 256  # tokens


def refuse_moved_tail(
    data: Data, path: object, read: Callable[[int, int], np.ndarray], trained: int, total: int
) -> None:
    """Takes a sequence that has only grown at its end, or a wholly other one.

    `read(start, stop)` gives tokens, of which the first `trained` of `total` are for training.
    """

    def probe(stop: int) -> int:
        return zlib.crc32(read(max(stop - PROBE, 0), stop).astype(np.int64).tobytes())

    start, end = probe(min(PROBE, trained)), probe(total)
    if (earlier := data.split_record.get("tail")) and trained < total:
        has_grown = trained >= earlier["trained"] and probe(earlier["trained"]) == earlier["border"]
        if not has_grown and (start == earlier["start"] or end == earlier["end"]):
            raise UsageError(
                f"{printable(path)} has changed, so its held-out end may have text that was "
                "trained on. Restore it, add new text only at its end, or train anew."
            )
    tail = {"start": start, "end": end, "trained": trained, "border": probe(trained)}
    data.split_record = {**data.split_record, "tail": tail}
