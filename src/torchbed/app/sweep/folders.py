"""A sweep's folder: the names of its jobs, and the files through which they are stopped."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from torchbed import migrate
from torchbed.utils.files import write_text
from torchbed.utils.runs import Run

CONTROL = ".control"  # a folder through which a sweep and its jobs talk, also across machines
MAX_NAME = 100


def folder_name(overrides: Sequence[str]) -> str:
    """Readable, safe in a shell and bounded. The hash keeps apart what the shortening joins."""
    plain = sorted(migrate.first_spelling(override).lstrip("+") for override in overrides)
    pieces = []
    for key, _, value in (override.partition("=") for override in plain):
        words = (re.split(r"[./]", key)[-1], value[-24:] if "/" in value else value[:12])
        pieces.append(
            "-".join(re.sub(r"[^A-Za-z0-9._-]+", "_", word).strip("_.") for word in words)
        )
    readable = "_".join(sorted(pieces, key=len))[:MAX_NAME].lstrip("-") or "job"
    return f"{readable}_{hashlib.sha256(repr(plain).encode()).hexdigest()[:8]}"


def share_a_mistake(jobs: Sequence[Run]) -> bool:
    """Whether one usage error stopped all the jobs before they had saved anything."""
    if any(job.checkpoints for job in jobs):
        return False
    results = [job.result for job in jobs]
    errors = {result.get("error") for result in results}
    return len(errors) == 1 and all(result.get("is_mistake") for result in results)


def ask_to_stop(sweep: Path, signum: int) -> None:
    write_text(sweep / CONTROL / "stop", str(signum))


def asked_to_stop(sweep: Path) -> int:
    """The signal that stops the sweep, or 0."""
    try:
        return int((sweep / CONTROL / "stop").read_text())
    except OSError:
        return 0
