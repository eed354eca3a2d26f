"""Notices that a run's folder has been deleted or moved."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchbed.engine.contracts import Context
from torchbed.utils.errors import FolderGone
from torchbed.utils.files import write_text
from torchbed.utils.links import own_folder


class FolderWatch:
    """Keeps a marker beside the checkpoints while a fit runs.

    The folder's name proves nothing: any write would make it anew, without the best checkpoint
    and the curves.
    """

    def __init__(self, context: Context) -> None:
        self.folder, self.parent = context.folder if context.is_main else None, context.parent
        self.checkpoints: Any = context.folder and context.folder / "checkpoints"
        self.marker: Path | None = None

    def __enter__(self) -> None:
        if self.folder:
            if self.parent and self.folder in self.parent.parents and not self.parent.exists():
                raise _gone(self.folder)  # during the set-up
            own_folder(checkpoints := self.folder / "checkpoints", keep="*.ckpt")
            for stale in checkpoints.glob(".in-use-*"):
                stale.unlink()
            write_text(marker := checkpoints / f".in-use-{uuid.uuid4().hex[:8]}", "")
            self.marker = marker

    def __exit__(self, *error: object) -> None:
        self.check()  # it also explains whatever failed for lack of the folder
        if marker := self.marker:
            self.marker = None
            with suppress(OSError):
                marker.unlink()
                marker.parent.rmdir()  # if nothing was saved

    def check(self) -> None:
        if self.marker and not self.marker.exists():
            checkpoints = self.marker.parent
            raise _gone(checkpoints if checkpoints.parent.exists() else checkpoints.parent)


def _gone(folder: Path) -> FolderGone:
    return FolderGone(
        f"{folder} was deleted or moved while the run was using it. If it was moved, continue it "
        "there with ckpt_path."
    )
