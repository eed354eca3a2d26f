"""Claims a job's folder, and leaves nothing behind if the job never starts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchbed.app.run.plan import Plan
from torchbed.utils.errors import SystemFault, UsageError
from torchbed.utils.files import remove_leftovers, try_lock
from torchbed.utils.links import own_folder


@contextmanager
def claimed(plan: Plan) -> Iterator[None]:
    """Locks the plan's folder, and lets the plan adapt to what is in it."""
    lock_path = plan.folder / ".lock"
    try:
        plan.folder.mkdir(parents=True, exist_ok=True)
        is_new = not lock_path.exists()
        tempfile.TemporaryFile(dir=plan.folder).close()  # an existing lock file proves nothing
        lock = try_lock(lock_path)
    except OSError as error:
        raise SystemFault(
            f"Could not write to {plan.folder}: {error.strerror}. Fix that, or choose another "
            "hydra.run.dir: with ckpt_path, the run goes on there."
        ) from error
    if lock is None:
        raise UsageError(
            f"{plan.folder} is in use by a live run. Stop it, or choose another folder."
        )
    with lock:
        try:
            plan.enter_folder()
            if not plan.is_done:
                own_folder(plan.folder / "checkpoints", keep="*.ckpt")
                remove_leftovers(plan.folder)
                remove_leftovers(plan.folder / "checkpoints")
            yield
        finally:
            if is_new and not has_started(plan):
                _clean_up(plan.folder)


def has_started(plan: Plan) -> bool:
    """Whether this start has written `result.json`."""
    with suppress(UsageError):
        return plan.run.result.get("start_id") == plan.start_id
    return False


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _clean_up(folder: Path) -> None:
    with suppress(OSError):
        (folder / ".lock").unlink()
        if not (folder / "config.yaml").exists():
            (folder / "train.log").unlink()
    remove_if_empty(folder)
