"""The jobs that a sweep has handed to Slurm, as `.submitit/queue.json` records them."""

import os
import subprocess
import zlib
from collections.abc import Mapping
from pathlib import Path

from torchbed.app import working_copy
from torchbed.utils import snapshot
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import write_json
from torchbed.utils.runs import Run

RECORD = ".submitit/queue.json"
PARTS = ("ids", "code", "yaml")


class Queue:
    def __init__(self, sweep: Path) -> None:
        self.path, record = sweep / RECORD, Run(sweep, missing_ok=True).read(RECORD)
        if not all(isinstance(record.get(part, {}), dict) for part in PARTS):
            raise UsageError(f"{self.path} is damaged. Delete it once Slurm has ended the jobs.")
        # By a job's folder: its latest id in Slurm, and the name of the working copy that it runs.
        self.ids: dict[str, str] = record.get("ids", {})
        self.code: dict[str, str] = record.get("code", {})
        self.yaml: dict[str, int] = record.get("yaml", {})  # the checksums at the first submission
        states = _ask_slurm() if self.code else {}
        # A job has its entry in `code` until it is known to have ended, since Slurm reuses ids.
        ids = {name: str(self.ids.get(name)) for name in self.code}
        self.states = {name: states[each] for name, each in ids.items() if each in states}

    def add(self, ids: Mapping[str, str], code: Path | None) -> None:
        self.ids |= ids
        self.code |= dict.fromkeys(ids, code.name if code else "")
        self.states |= dict.fromkeys(ids, "queued")
        self.yaml = _checksums() | self.yaml
        self._save()

    def forget_ended(self) -> None:
        """Removes the working copies that no job in the queue needs."""
        if self.code.keys() - self.states.keys():
            needed = {name: self.code[name] for name in self.states}
            for copy in set(filter(None, map(str, self.code.values()))) - set(needed.values()):
                working_copy.remove(copy)
            self.code = needed
            self._save()

    def changed_yaml(self) -> list[str]:
        """Returns the files of this command's config that have changed since the submission."""
        return [path for path, now in _checksums().items() if self.yaml.get(path, now) != now]

    def _save(self) -> None:
        write_json(self.path, {part: getattr(self, part) for part in PARTS})


def _checksums() -> dict[str, int]:
    return {path: zlib.crc32(content) for path, content in snapshot.composed.items()}


def _ask_slurm() -> dict[str, str]:
    """Returns "queued" or "running" for each of this user's jobs that hasn't ended, by its id."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"]
    variables = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip().rpartition("\n")[2]
        raise SystemFault(
            f"Could not ask Slurm about the sweep's jobs: {reason}. Nothing was submitted. Try "
            "again where squeue works, or see the finished jobs with torchbed-report."
        ) from None
    rows = (line.split() for line in done.stdout.splitlines())
    running = ("RUNNING", "COMPLETING")
    return {row[0]: "running" if row[1] in running else "queued" for row in rows if row[1:]}
