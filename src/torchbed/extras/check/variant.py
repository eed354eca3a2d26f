"""What passes between the command and a trial's processes."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchbed.extras.check.evidence import Evidence


class Variant(NamedTuple):
    """How a trial differs from the others, beside its trainer's settings."""

    pieces: int = 1  # Each batch is divided into so many, whose gradients are accumulated.
    stop_at: int = 0  # A stop signal comes after this update.
    keeps_workers: bool = False  # The others load in their own process.
    stages: Sequence[str] = ()  # With any, the trial scores a checkpoint and doesn't train.
    ignored: Sequence[str] = ()  # patterns for metrics and attributes


def write_evidence(folder: Path, rank: int, evidence: Evidence) -> None:
    (folder / f"evidence-{rank}").write_bytes(pickle.dumps(evidence))


def read_evidence(folder: Path, rank: int) -> Evidence:
    """The file comes from this command's own process, in a folder that only this user can open."""
    return pickle.loads((folder / f"evidence-{rank}").read_bytes())
