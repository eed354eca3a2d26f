import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from torchbed.engine import Logger
from torchbed.engine.loggable import as_pixels
from torchbed.utils.files import replacing, write_text
from torchbed.utils.links import has_signature, own_folder


class CSVLogger(Logger):
    """`metrics.csv`, with one header. A metric that appears late gets a new column.

    Texts and images go to `media/NAME/STEP.txt` and `.png`.
    """

    def __init__(self) -> None:
        self.columns = ["step", "epoch"]
        self.rows = 0  # in the file
        self._unwritten: list[dict[str, Any]] = []

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        self.path = folder / "metrics.csv"
        self._rewrite((source or folder) / "metrics.csv")  # drops what came after the checkpoint

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        self._unwritten.append({"step": step, "epoch": epoch, **scalars})
        new = [name for name in scalars if name not in self.columns]
        self.columns += new
        if new or self._unwritten[1:]:  # after a failed write the file may end in half a row
            self._rewrite(self.path)
            return
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerows(self._unwritten)
        self.rows, self._unwritten = self.rows + 1, []

    def log_text(self, name: str, text: str, step: int) -> None:
        write_text(self._media_path(name, step, "txt"), text)

    def log_image(self, name: str, image: Tensor, step: int) -> None:
        pixels = as_pixels(image)
        with replacing(self._media_path(name, step, "png")) as path:
            Image.fromarray(pixels).save(path, "PNG")

    def _media_path(self, name: str, step: int, ending: str) -> Path:
        folders = [re.sub(r"^\.|[^\w .-]", "_", part) for part in name.split("/")]
        folder = self.path.parent
        for part in ("media", *folders):
            own_folder(folder := folder / part)
        return folder / f"{step:08d}.{ending}"

    def _rewrite(self, source: Path) -> None:
        rows = 0
        with replacing(self.path) as path, path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, self.columns, extrasaction="ignore", lineterminator="\n")
            writer.writeheader()
            for row in chain(islice(_read(source), self.rows), self._unwritten):
                writer.writerow(row)
                rows += 1
        self.rows, self._unwritten = rows, []

    def state_dict(self) -> dict[str, Any]:
        if self._unwritten:
            self._rewrite(self.path)
        return {"columns": self.columns, "rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.columns, self.rows = state["columns"], state["rows"]


def _read(path: Path) -> Iterator[dict[str, Any]]:
    if has_signature(path, b"step"):  # else it may be a link to a private file
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.DictReader(file)
