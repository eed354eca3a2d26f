"""What a parameter means to a run: `max_epochs: Annotated[int, Role.LIMIT]`."""

from dataclasses import dataclass
from enum import StrEnum


class Role(StrEnum):
    """A role covers the keys below its parameter too, unless they have one of their own.

    Its value works in its place, for code that imports nothing: `Annotated[float, "tunable"]`.
    """

    # What continuing a run and pooling runs do with the value.
    TUNABLE = "tunable"  # may change while there are updates left, and the change is recorded
    SCORING = "scoring"  # tunable, also after the last update
    FIXED = "fixed"  # can't change; `Fixed` adds the reason
    SPLIT = "split"  # fixed, also for an evaluation
    REPLICATE = "replicate"  # fixed, and reports pool the runs that differ only in it
    LIMIT = "limit"  # how long the run trains: a new value extends the same run
    HARDWARE = "hardware"  # where the run trains: it can go on elsewhere
    NEUTRAL = "neutral"  # never changes a result
    LABEL = "label"  # tells runs apart for people, but not for reports

    # What the value points to.
    INPUT_PATH = "input_path"  # must exist, and is stored as an absolute path
    PATH = "path"  # need not exist, and may be a name; stored as an absolute path if it exists
    OUTPUT_PATH = "output_path"  # a path or address to write to; never taken from a stored config
    PRETRAINED = "pretrained"  # initial weights: null whenever a checkpoint supplies them
    LOCAL = "local"  # chooses among the user's own files, so a stored config never sets it


@dataclass(frozen=True)
class Fixed:
    """`Role.FIXED`, with the reason that the refusal gives."""

    reason: str


ACTS_AT_START = Fixed("it acts at the start")
DECIDES_SCORES = Fixed("saved scores rest on it")
PLACES_SAMPLES = Fixed("it changes the samples' places")
KEEPS_FROZEN = Fixed("what is frozen stays so until unfreeze_at_epoch")
SHAPES_WEIGHTS = Fixed("the weights were trained for it")
