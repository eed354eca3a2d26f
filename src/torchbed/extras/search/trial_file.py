"""The file through which a search tells a job of its pruner, and of the trials so far."""

from pathlib import Path

from torchbed.app.logs import CONTROL


def trial_file(job: Path) -> Path:
    return job.parent / CONTROL / f"{job.name}.trial"
