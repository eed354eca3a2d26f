"""Notices that a run's folder has been deleted or moved."""

import uuid
from contextlib import suppress
from pathlib import Path

from torchbed.utils.errors import FolderGone
from torchbed.utils.files import write_text
from torchbed.utils.links import own_folder


class FolderWatch:
    """Keeps a marker beside the checkpoints while a fit runs.

    The folder's name proves nothing: any write would make it anew, without the best checkpoint
    and the curves.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder  # None on the ranks that write nothing
        self._marker: Path | None = None

    def __enter__(self) -> None:
        if self.folder:
            own_folder(checkpoints := self.folder / "checkpoints", keep="*.ckpt")
            for stale in checkpoints.glob(".in-use-*"):
                stale.unlink()
            write_text(marker := checkpoints / f".in-use-{uuid.uuid4().hex[:8]}", "")
            self._marker = marker

    def __exit__(self, *error: object) -> None:
        self.check()  # it also explains whatever failed for lack of the folder
        if marker := self._marker:
            self._marker = None
            with suppress(OSError):
                marker.unlink()
                marker.parent.rmdir()  # if nothing was saved

    def check(self) -> None:
        if self._marker and not self._marker.exists():
            gone = self._marker.parent if self._marker.parents[1].exists() else self.folder
            raise FolderGone(
                f"{gone} was deleted or moved while the run was using it. If it was moved, "
                "continue it there with ckpt_path."
            )
