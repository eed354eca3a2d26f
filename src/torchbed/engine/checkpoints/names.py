"""The names of a run's checkpoints. The trainer writes "last"; callbacks give it more names."""

from pathlib import Path

from torchbed.engine.checkpoints.files import index_formats
from torchbed.utils.errors import UsageError
from torchbed.utils.files import link
from torchbed.utils.runs import checkpoint_path, find_checkpoint, is_newest, real_path


def add_name(checkpoint: Path, folder: Path, name: str) -> None:
    """Makes the checkpoint the one called `name` in a run's folder, in one atomic step."""
    target = checkpoint_path(folder, name)
    for each in index_formats():
        each.bring_along(checkpoint, target)
    retire(target)
    link(checkpoint, target)


def remove(folder: Path, name: str) -> None:
    """Removes the name, if it is there. The state stays under its other names."""
    retire(path := checkpoint_path(folder, name))
    path.unlink(missing_ok=True)


def retire(path: Path) -> None:
    """Call it before a checkpoint is replaced or removed: an index leaves other files behind."""
    for each in index_formats():
        each.retire(path)


def remove_retired(folder: Path) -> None:
    """Removes those files, unless another name still needs them. No write may be under way."""
    for each in index_formats():
        each.remove_retired(folder / "checkpoints")


def find_parent(ckpt_path: str | Path | None, folder: Path | None) -> Path | None:
    """The checkpoint that a fit continues. Refuses a fit that would overwrite another run."""
    parent = real_path(find_checkpoint(Path(ckpt_path), "last")) if ckpt_path else None
    holds_run = folder and checkpoint_path(folder, "last").exists()
    if folder and holds_run and not (parent and is_newest(parent, folder)):
        raise UsageError(f"{folder} holds a run. Continue it with ckpt_path, or choose another.")
    return parent
